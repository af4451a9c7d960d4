import json
import warnings
from collections.abc import Callable
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

import fusedformer as ff
from fusedformer.cli import precisions
from fusedformer.cli.cases import Case, model_cases, op_cases
from fusedformer.cli.errors import fail, require_extra
from fusedformer.cli.info import devices, environment
from fusedformer.cli.memory import peak_bytes
from fusedformer.cli.texts import choose_texts
from fusedformer.cli.timing import race
from fusedformer.ops.arguments import ArgumentError
from fusedformer.reference.tolerance import largest_error

_FOR_MODEL = "With MODEL"
_WITHOUT_MODEL = "Without MODEL"
_CHART_FORMATS = (".png", ".svg", ".pdf")


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def bench(
    model: Annotated[
        str | None, typer.Argument(help="A Hugging Face hub name, or a folder.")
    ] = None,
    texts: Annotated[
        Path | None, typer.Option(help="Your own texts, one a line.", rich_help_panel=_FOR_MODEL)
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(
            help="Of the texts, unless it is UTF-8 or UTF-16.", rich_help_panel=_FOR_MODEL
        ),
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, max=4096, rich_help_panel=_FOR_MODEL)] = 16,
    skip_padding: Annotated[
        bool, typer.Option("--skip-padding", help="As in ff.fuse.", rich_help_panel=_FOR_MODEL)
    ] = False,
    device: Annotated[
        str, typer.Option(help="cpu, cuda or cuda:N.", rich_help_panel=_FOR_MODEL)
    ] = "cpu",
    ops: Annotated[bool, typer.Option(help="Time each op.", rich_help_panel=_WITHOUT_MODEL)] = True,
    models: Annotated[
        bool, typer.Option(help="Time bert-base.", rich_help_panel=_WITHOUT_MODEL)
    ] = True,
    only: Annotated[str, typer.Option(help="Only cases whose name or size contains this.")] = "",
    dtype: Dtype = Dtype.float32,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each side gets.")] = 3,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Also write the results here.")
    ] = None,
    chart: Annotated[
        Path | None, typer.Option(help="Also draw them, as .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Say what fusing and quantising would give MODEL. Without one, time the ops and bert-base."""
    _check_outputs(texts, json_path, chart)
    place = {str(known): known for known in devices()}.get("cuda:0" if device == "cuda" else device)
    if place is None:
        fail(f"there is no device {device!r}; choose from {', '.join(map(str, devices()))}")
    torch.manual_seed(0)
    fused = None
    if model is not None:
        cases, fused = _user_cases(
            model, texts, encoding, batch_size, getattr(torch, dtype.value), place, skip_padding
        )
    elif texts is not None or skip_padding or place.type != "cpu":
        fail("--texts, --skip-padding and --device need a MODEL")
    else:
        cases = _own_cases(getattr(torch, dtype.value), ops, models)
    if not (cases := [case for case in cases if only in f"{case.name} {case.size}"]):
        fail(f"no case matches {only!r}")

    cases.sort(key=lambda case: case.name)
    progress = track(cases, "Timing", console=Console(stderr=True), transient=True)
    results = [_measure(case, rounds, place, with_memory=model is not None) for case in progress]
    _print(results)
    if fused is not None:
        if place.type == "cpu" and dtype is Dtype.float32:
            _add_precisions(results, cases, fused, skip_padding or None, rounds)
        typer.echo(f"\n{ff.explain(fused)}")
    try:
        if json_path is not None:
            report = {"environment": environment(), "dtype": dtype.value, "results": results}
            json_path.write_text(json.dumps(report, indent=1) + "\n")
        if chart is not None:
            from fusedformer.cli.chart import draw

            draw(results, f"{model or 'fusedformer'}, {dtype.value} on {place}", chart)
    except OSError as error:
        fail(f"cannot write {error.filename}: {error.strerror}")


def _check_outputs(texts: Path | None, json_path: Path | None, chart: Path | None) -> None:
    """Before minutes are spent on timing."""
    for path in filter(None, (json_path, chart)):
        if not path.parent.is_dir():
            fail(f"there is no folder {path.parent}")
        if path.is_dir():
            fail(f"{path} is a folder")
        if texts is not None and texts.exists() and path.exists() and path.samefile(texts):
            fail(f"writing {path} would replace the texts")
    if chart is not None:
        require_extra("--chart", "matplotlib")
        if chart.suffix.lower() not in _CHART_FORMATS:
            fail(f"the chart's name must end in one of {', '.join(_CHART_FORMATS)}")


def _user_cases(
    name: str,
    path: Path | None,
    encoding: str | None,
    batch_size: int,
    dtype: torch.dtype,
    device: torch.device,
    skip_padding: bool,
) -> tuple[list[Case], torch.nn.Module]:
    texts = choose_texts(path, batch_size, encoding)
    require_extra("bench MODEL", "transformers")
    from fusedformer.cli.user_model import UserModel

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fuse found nothing")  # the report says so
        model = UserModel(name, dtype, device, skip_padding)
    if path is not None and not model.takes_text:
        fail(f"{name!r} does not take text")
    return list(model.cases(texts)), model.fused


def _add_precisions(
    results: list[dict[str, Any]],
    cases: list[Any],
    fused: torch.nn.Module,
    skip_padding: bool | None,
    rounds: int,
) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(fuse|quantize) found no")
        try:
            models = precisions.in_each_precision(fused, skip_padding)
        except ArgumentError as error:
            typer.echo(f"\nOther precisions are left out: {error}")
            return
    console = Console(stderr=True)
    for row, case in zip(
        results, track(cases, "Timing", console=console, transient=True), strict=True
    ):
        row["precisions"] = precisions.compare(models, case.run, row["eager_ms"], rounds)
    precisions.show(results)


def _own_cases(dtype: torch.dtype, ops: bool, models: bool) -> list[Case]:
    cases = list(op_cases(dtype)) if ops else []
    if models and find_spec("transformers") is None:
        typer.echo("Leaving out the model: it needs `pip install transformers`.", err=True)
    elif models:
        cases += model_cases(dtype)
    return cases


@torch.inference_mode()
def _measure(case: Case, rounds: int, device: torch.device, with_memory: bool) -> dict[str, Any]:
    def to_the_end(call: Callable[[], Any]) -> Callable[[], Any]:
        return call if device.type == "cpu" else lambda: (call(), torch.cuda.synchronize(device))  # type: ignore[func-returns-value]

    seconds = race({"eager": to_the_end(case.eager), "fused": to_the_end(case.fused)}, rounds)
    ours, theirs = case.fused(), case.eager()
    row = {
        "case": case.name,
        "size": case.size,
        "eager_ms": round(seconds["eager"] * 1e3, 5),
        "fused_ms": round(seconds["fused"] * 1e3, 5),
        "speedup": round(seconds["eager"] / seconds["fused"], 2),
    }
    if ours.is_floating_point():
        row["largest_difference"] = largest_error(ours, theirs.double())
    else:
        row["same_tokens"] = torch.equal(ours, theirs)
    if with_memory:
        row["eager_mb"] = round(peak_bytes(case.eager, device) / 1e6, 1)
        row["fused_mb"] = round(peak_bytes(case.fused, device) / 1e6, 1)
    return row


def _print(results: list[dict[str, Any]]) -> None:
    memory = ("eager_mb", "fused_mb") if "eager_mb" in results[0] else ()
    titles = (
        "eager ms",
        "fused ms",
        "speed-up",
        *(key.replace("_mb", " MB") for key in memory),
        "diff",
    )
    table = Table(
        "case",
        "size",
        *(Column(title, justify="right") for title in titles),
        box=None,
        pad_edge=False,
    )
    for row in results:
        if "same_tokens" in row:
            difference = "same tokens" if row["same_tokens"] else "other tokens"
        else:
            difference = f"{row['largest_difference']:.0e}"
        times = f"{row['eager_ms']:.4g}", f"{row['fused_ms']:.4g}", f"{row['speedup']:.2f}×"
        table.add_row(
            row["case"], row["size"], *times, *(str(row[key]) for key in memory), difference
        )
    Console(width=110).print(table)
