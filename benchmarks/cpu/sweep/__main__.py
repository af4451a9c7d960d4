"""Times every cell, and lists the worst ratios first.

A cell is a subject and size, a dtype, forward or forward and backward, and a number of threads.
Its ratio is against the fastest alternative. Under `torch.compile` both sides are compiled.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
import typer
from torch import Tensor

from benchmarks.common import RESULTS, save
from benchmarks.cpu.sweep import models, ops
from benchmarks.cpu.sweep.subject import OURS, Contender, Subject
from fusedformer.backends import DTYPES
from fusedformer.cli.timing import race

INTERFACES = {
    "function": ops.ops,
    "module": models.modules,
    "fuse": models.families,
    "quantize": models.quantized,
    "generate": models.generation,
    "fine-tuning": models.fine_tuning,
    "compile": ops.ops,
}
# A first look is short. A ratio below this is then measured again, at length.
_CLOSE = 1.3


def main(only: str = "", output: Path = RESULTS / "sweep.json") -> None:
    """`only` is a regular expression for the cells' descriptions."""
    rows = sorted(_cells(re.compile(only)), key=lambda row: row["ratio"])
    save(output, rows, ["transformers"])
    slower = [row for row in rows if row["ratio"] < 1]
    for row in slower:
        print(f"{row['ratio']:5.2f}× {row['us']:9.1f} µs  {row['cell']}")
    print(f"{len(slower)} of {len(rows)} cells are below 1.0×")


def _cells(only: re.Pattern[str]) -> Iterator[dict[str, Any]]:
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
                subject.passes, {all_threads} if compiles else {1, all_threads}
            ):
                passes = "backward too" if trains else "forward"
                how = f"{str(dtype).removeprefix('torch.')}, {passes}, {threads} threads"
                cell = f"{interface}: {subject.name}, {subject.size}, {how}"
                if only.search(cell):
                    torch.set_num_threads(threads)
                    yield {"cell": cell, **_time(subject, trains, compiles)}


def _time(subject: Subject, trains: bool, compiles: bool) -> dict[str, float]:
    contenders = subject.contenders
    if compiles:
        torch.compiler.reset()
        contenders = {key: Contender(torch.compile(x.call)) for key, x in contenders.items()}
    inputs = [x.detach().requires_grad_(trains) for x in subject.inputs]
    with torch.set_grad_enabled(trains):
        calls = {key: _call(x, inputs, trains) for key, x in contenders.items()}
        row = _row(race(calls, rounds=3, haste=20))
        return row if row["ratio"] >= _CLOSE else _row(race(calls, rounds=15, haste=10, warm=True))


def _row(seconds: dict[str, float]) -> dict[str, float]:
    ours = seconds.pop(OURS)
    return {"ratio": round(min(seconds.values()) / ours, 2), "us": round(ours * 1e6, 1)}


def _call(contender: Contender, inputs: Sequence[Tensor], trains: bool) -> Callable[[], Any]:
    function, module = contender
    module.train(trains)
    if not trains:
        return lambda: function(*inputs)
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    grad = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), leaves, grad, allow_unused=True)


typer.run(main)
