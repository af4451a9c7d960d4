"""Builds, checks, tests and benchmarks on a GPU, with no network and no pretrained weights.

    python benchmarks/gpu.py build check ops

Each stage is stopped after 9.5 minutes, and leaves STAGE.json in --output with the card and the
commit. `--rehearse` runs it on the CPU, through Triton's interpreter and at tiny sizes.
"""

import json
import os
import subprocess
import sys
import time
from enum import Enum
from pathlib import Path
from typing import Any

import torch
import typer

from gpu_timing import milliseconds, wall_milliseconds

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 570


class Stage(str, Enum):
    build = "build"
    check = "check"
    test_attention = "test-attention"
    test_others = "test-others"
    test_large = "test-large"
    ops = "ops"
    models = "models"
    tune = "tune"


def main(
    stages: list[Stage],
    output: Path = ROOT / "build" / "gpu",
    rehearse: bool = False,
    commit: str = "",
) -> None:
    """`commit` is for a copy of the source that is not a git checkout."""
    if not (rehearse or torch.cuda.is_available()):
        raise typer.BadParameter("there is no GPU; --rehearse runs on the CPU")
    output = output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    if rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "FUSEDFORMER_BACKEND": "triton"}
    # The build is in place, so the Python environment may be read-only.
    sys.path.insert(0, str(ROOT / "python"))
    os.environ["PYTHONPATH"] = f"{ROOT / 'python'}:{ROOT / 'benchmarks'}"
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    facts = {
        "card": "none: a rehearsal on the CPU" if rehearse else torch.cuda.get_device_name(),
        "commit": commit or described.stdout.strip() or "unknown",
        "torch": torch.__version__,
    }
    failed = False
    for stage in stages:
        start = time.monotonic()
        if stage in (Stage.ops, Stage.models):
            result = benchmark(stage, "cpu" if rehearse else "cuda", rehearse)
        else:
            result = run(command(stage, output, rehearse), output / f"{stage.value}.log")
        report = {**facts, "seconds": round(time.monotonic() - start), **result}
        (output / f"{stage.value}.json").write_text(json.dumps(report, indent=1) + "\n")
        print(
            f"{stage.value}: {'passed' if result['passed'] else 'FAILED'} in {report['seconds']} s"
        )
        failed |= not result["passed"]
    raise typer.Exit(int(failed))


def command(stage: Stage, output: Path, rehearse: bool) -> list[str]:
    if stage is Stage.build:
        return ["setup.py", "--quiet", "egg_info", "build_ext", "--inplace"]
    # A rehearsal loads the tests' interpreter, because Triton's own computes bfloat16 wrongly.
    run_module = "tests/interpreter.py" if rehearse else "-m"
    if stage is Stage.check:
        return [run_module, "fusedformer", "check"]
    if stage is Stage.tune:
        small = ["--device=cpu", "--tiny", "--only=half( 64)?$"] if rehearse else []
        return [run_module, "tune_tiles", f"--output={output / 'tiles.json'}", *small]
    chosen, marks = {
        Stage.test_attention: ("gpu and attention", "not large"),
        Stage.test_others: ("gpu and not attention and not rehearsal", "not large"),
        Stage.test_large: ("gpu", "large"),
    }[stage]
    # Compiling takes most of the time, so the tests run on every core.
    workers = 0 if rehearse or stage is Stage.test_large else min(os.cpu_count() or 1, 16)
    return [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        f"-n={workers}",
        "-k",
        chosen,
        "-m",
        f"{marks} and not pretrained",
    ]


def run(arguments: list[str], log: Path) -> dict[str, Any]:
    environment = {
        name: value for name, value in os.environ.items() if name != "FUSEDFORMER_BACKEND"
    }
    with log.open("w") as file:
        # `timeout` ends the whole process group, test workers included.
        limited = ["timeout", str(STAGE_SECONDS), sys.executable, *arguments]
        status = subprocess.run(
            limited, cwd=ROOT, env=environment, stdout=file, stderr=file
        ).returncode
    ending = log.read_text().splitlines()[-25:]
    print(*ending, sep="\n")
    return {"passed": status == 0, "status": status, "ending": ending}


@torch.no_grad()
def benchmark(stage: Stage, device: str, tiny: bool) -> dict[str, Any]:
    from gpu_cases import Cases  # which needs the build

    deadline = time.monotonic() + STAGE_SECONDS - 60
    source = torch.randn(64 if tiny else 1 << 28, device=device)
    target = torch.empty_like(source)
    copy_rate = 2 * source.nbytes / milliseconds(lambda: target.copy_(source), device)
    rows = []
    for case in getattr(Cases(device, tiny), stage.value)():
        if time.monotonic() > deadline:
            rows.append({"case": case.name, "ms": {}, "errors": {"fused": "out of time"}})
            continue
        row: dict[str, Any] = {"case": case.name, "ms": {}, "wall_ms": {}, "errors": {}}
        for name, call in case.contenders.items():
            try:
                call()
                row["ms"][name] = milliseconds(call, device)
                row["wall_ms"][name] = wall_milliseconds(call, device)
            except Exception as error:  # an SDPA backend refuses what it lacks
                row["errors"][name] = f"{type(error).__name__}: {error}"[:300]
        if ours := row["ms"].get("fused"):
            row["speedup"] = (
                min((ms for name, ms in row["ms"].items() if name != "fused"), default=0) / ours
            )
            row["share_of_copy_rate"] = case.bytes_moved / ours / copy_rate
            row["tflops"] = case.operations / ours / 1e9
        summary = (
            "{speedup:.2f}× the best peer, {share_of_copy_rate:.0%} of copy, {tflops:.0f} TFLOP/s"
        )
        print(
            f"{case.name}: {summary.format(**row) if ours else row['errors']['fused']}", flush=True
        )
        rows.append(row)
    return {
        "passed": all("fused" in row["ms"] for row in rows),
        "copy_tb_per_s": copy_rate / 1e9,
        "results": rows,
    }


if __name__ == "__main__":
    typer.run(main)
