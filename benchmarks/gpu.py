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

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 570


class Stage(str, Enum):
    build = "build"
    check = "check"
    test_attention = "test-attention"
    test_others = "test-others"
    test_large = "test-large"
    memcheck = "memcheck"
    racecheck = "racecheck"
    ops = "ops"
    ops_compiled = "ops-compiled"
    models = "models"
    models_compiled = "models-compiled"
    training = "training"
    training_compiled = "training-compiled"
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
        if stage.value.startswith(("ops", "models", "training")):
            result = benchmark(stage, output, rehearse, facts["card"])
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
    python = sys.executable
    if stage is Stage.build:
        card = "8.0" if rehearse else "{}.{}".format(*torch.cuda.get_device_capability())
        return [
            "env",
            f"TORCH_CUDA_ARCH_LIST={card}",
            python,
            "setup.py",
            "--quiet",
            "egg_info",
            "build_ext",
            "--inplace",
        ]
    # A rehearsal loads the tests' interpreter, because Triton's own computes bfloat16 wrongly.
    run_module = "tests/interpreter.py" if rehearse else "-m"
    if stage is Stage.check:
        return [python, run_module, "fusedformer", "check"]
    if stage is Stage.tune:
        small = ["--device=cpu", "--tiny", "--only=half( 64)?$"] if rehearse else []
        return [python, run_module, "tune_tiles", f"--output={output / 'tiles.json'}", *small]
    if stage in (Stage.memcheck, Stage.racecheck):
        # Without torch's cache of memory, each tensor has bounds that the tool knows.
        sanitizer = [
            "env",
            "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
            "compute-sanitizer",
            f"--tool={stage.value}",
            "--error-exitcode=1",
            "--kernel-name=kns=2ff4cuda",
        ]
        tests = [
            python,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "tests/cuda_backend/test_kernel_variants.py",
            "-k",
            "cuda-gpu and not allocation",
        ]
        return tests if rehearse else sanitizer + tests
    chosen, marks = {
        Stage.test_attention: ("gpu and attention", "not large"),
        Stage.test_others: ("gpu and not attention and not rehearsal", "not large"),
        Stage.test_large: ("gpu", "large"),
    }[stage]
    # Compiling takes most of the time, so the tests run on every core.
    workers = 0 if rehearse or stage is Stage.test_large else min(os.cpu_count() or 1, 16)
    return [
        python,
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
        limited = ["timeout", str(STAGE_SECONDS), *arguments]
        status = subprocess.run(
            limited, cwd=ROOT, env=environment, stdout=file, stderr=file
        ).returncode
    ending = log.read_text().splitlines()[-25:]
    print(*ending, sep="\n")
    return {"passed": status == 0, "status": status, "ending": ending}


@torch.no_grad()
def benchmark(stage: Stage, output: Path, rehearse: bool, card: str) -> dict[str, Any]:
    # These need the build.
    from gpu_cases import OpCases
    from gpu_measure import draw, faster_backends, measure
    from gpu_models import model_cases

    device, compiled = "cpu" if rehearse else "cuda", stage.value.endswith("compiled")
    if stage.value.startswith("ops"):
        cases = iter(OpCases(device, rehearse, compiled))
    else:
        cases = model_cases(device, rehearse, stage.value.startswith("training"), compiled)
    # The last contender may start a compilation just before the deadline.
    result = measure(cases, device, time.monotonic() + STAGE_SECONDS - (120 if compiled else 30))
    draw(result["results"], f"{stage.value}, {card}", output / f"{stage.value}.png")
    if stage is Stage.ops:
        table = faster_backends(result["results"])
        (output / "gpu_defaults.json").write_text(json.dumps(table, indent=1) + "\n")
    return result


if __name__ == "__main__":
    typer.run(main)
