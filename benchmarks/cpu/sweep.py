"""Times everything against its PyTorch alternative, and lists the worst ratios first.

A cell is a subject and size, a dtype, forward or forward and backward, and a number of threads.
Under `torch.compile` both sides are compiled.
"""

import re
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
import typer
from torch import Tensor, nn

from benchmarks.common import RESULTS, save
from benchmarks.cpu import sweep_cases
from benchmarks.cpu.sweep_cases import Subject
from fusedformer.backends import DTYPES
from fusedformer.cli.timing import race

INTERFACES = {
    "function": sweep_cases.ops,
    "module": sweep_cases.modules,
    "fuse": sweep_cases.families,
    "compile": sweep_cases.ops,
}


def main(only: str = "", rounds: int = 3, output: Path = RESULTS / "sweep.json") -> None:
    """`only` is a regular expression for the cells' descriptions."""
    rows = sorted(_cells(re.compile(only), rounds), key=lambda row: row["ratio"])
    save(output, rows, ["transformers"])
    for row in rows[:60]:
        print(f"{row['ratio']:5.2f}× {row['us']:9.1f} µs  {row['cell']}")
    print(f"{sum(row['ratio'] < 1 for row in rows)} of {len(rows)} cells are below 1.0×")


def _cells(only: re.Pattern[str], rounds: int) -> Iterator[dict[str, Any]]:
    transformers.logging.set_verbosity_error()
    all_threads = torch.get_num_threads()
    for interface, dtype in product(INTERFACES, DTYPES):
        compiles = interface == "compile"
        torch.manual_seed(0)
        for subject in INTERFACES[interface](dtype):
            # Compiling takes seconds for each cell.
            if compiles and (dtype != torch.float32 or not subject.size.startswith("odd")):
                continue
            for trains, threads in product(
                (False, True), {all_threads} if compiles else {1, all_threads}
            ):
                passes = "backward too" if trains else "forward"
                how = f"{str(dtype).removeprefix('torch.')}, {passes}, {threads} threads"
                cell = f"{interface}: {subject.name}, {subject.size}, {how}"
                if only.search(cell):
                    torch.set_num_threads(threads)
                    yield {"cell": cell, **_time(subject, trains, compiles, rounds)}


def _time(subject: Subject, trains: bool, compiles: bool, rounds: int) -> dict[str, float]:
    functions = [subject.ours, subject.torchs]
    if compiles:
        torch.compiler.reset()
        functions = [torch.compile(function) for function in functions]
    inputs = [x.detach().requires_grad_(trains) for x in subject.inputs]
    with torch.set_grad_enabled(trains):
        modules = subject.modules or [nn.Module()] * 2
        calls = [_call(*pair, inputs, trains) for pair in zip(functions, modules, strict=True)]
        seconds = race(dict(zip(("ours", "torch"), calls, strict=True)), rounds, haste=12)
    return {
        "ratio": round(seconds["torch"] / seconds["ours"], 2),
        "us": round(seconds["ours"] * 1e6, 1),
    }


def _call(
    function: Any, module: nn.Module, inputs: list[Tensor], trains: bool
) -> Callable[[], Any]:
    module.train(trains)
    if not trains:
        return lambda: function(*inputs)
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    grad = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), leaves, grad, allow_unused=True)


if __name__ == "__main__":
    typer.run(main)
