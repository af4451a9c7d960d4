import json
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from fusedformer.cli.cases import Case, model_cases, op_cases
from fusedformer.cli.info import environment
from fusedformer.cli.timing import race
from fusedformer.reference.tolerance import largest_error


class Dtype(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def bench(
    ops: Annotated[bool, typer.Option(help="Time each op.")] = True,
    models: Annotated[bool, typer.Option(help="Time bert-base. Needs transformers.")] = True,
    only: Annotated[str, typer.Option(help="Only cases whose name or size contains this.")] = "",
    dtype: Dtype = Dtype.float32,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each side gets.")] = 3,
    json_path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Also write the results here.")
    ] = None,
) -> None:
    """Time the ops and a model against eager PyTorch, on this machine's CPU."""
    messages = Console(stderr=True, markup=False, highlight=False)
    if json_path is not None and not json_path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {json_path.parent}", param_hint="--json")
    torch.manual_seed(0)
    cases = list(op_cases(getattr(torch, dtype.value))) if ops else []
    if models and find_spec("transformers") is None:
        messages.print("Leaving out the model: it needs `pip install transformers`.")
    elif models:
        cases += model_cases(getattr(torch, dtype.value))
    cases = [case for case in cases if only in f"{case.name} {case.size}"]
    if not cases:
        raise typer.BadParameter(f"no case matches {only!r}", param_hint="--only")
    cases.sort(key=lambda case: case.name)
    results = [
        _measure(case, rounds) for case in track(cases, "Timing", console=messages, transient=True)
    ]

    numbers = [
        Column(title, justify="right") for title in ("eager ms", "fused ms", "speed-up", "diff")
    ]
    table = Table("case", "size", *numbers, box=None, pad_edge=False)
    for row in results:
        times = f"{row['eager_ms']:.4g}", f"{row['fused_ms']:.4g}", f"{row['speedup']:.2f}×"
        table.add_row(row["case"], row["size"], *times, f"{row['largest_difference']:.0e}")
    Console(width=100).print(table)
    if json_path is not None:
        report = {"environment": environment(), "dtype": dtype.value, "results": results}
        json_path.write_text(json.dumps(report, indent=1) + "\n")


@torch.inference_mode()
def _measure(case: Case, rounds: int) -> dict[str, Any]:
    seconds = race({"eager": case.eager, "fused": case.fused}, rounds)
    return {
        "case": case.name,
        "size": case.size,
        "eager_ms": round(seconds["eager"] * 1e3, 5),
        "fused_ms": round(seconds["fused"] * 1e3, 5),
        "speedup": round(seconds["eager"] / seconds["fused"], 2),
        "largest_difference": largest_error(case.fused(), case.eager().double()),
    }
