"""Measuring the GPU script's cases, and what follows from the results."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch

import fusedformer as ff
from fusedformer import backends
from fusedformer.backends import cuda_library
from gpu_cases import OURS, Case
from gpu_timing import host_milliseconds, milliseconds, wall_milliseconds

Row = dict[str, Any]
Setting = Callable[[], AbstractContextManager[Any]]

# An op without cases of its own takes the default of the one that shares its kernels.
_FOLLOWS = {
    "add_rms_norm": "add_layer_norm",
    "linear": "feed_forward",
    "varlen_attention": "attention",
}


def measure(cases: Iterable[Case], device: str, deadline: float) -> dict[str, Any]:
    bytes_per_ms, operations_per_ms = _limits(device)
    rows = []
    for case in cases:
        row: Row = {
            "case": case.name,
            "op": case.op,
            "kind": case.kind,
            "contenders": {},
            "errors": {},
        }
        for name, call, setting in _contenders(case, device):
            try:
                if time.monotonic() > deadline:
                    raise TimeoutError("the stage is out of time")
                with setting():
                    row["contenders"][name] = _figures(call, device)
            except Exception as error:  # an SDPA backend refuses what it lacks
                row["errors"][name] = f"{type(error).__name__}: {error}"[:300]
        floor = max(case.bytes_moved / bytes_per_ms, case.operations / operations_per_ms)
        found = row["contenders"]
        best_peer = min((found[name]["ms"] for name in found if not _is_ours(name)), default=0)
        for figures in found.values():
            figures |= {
                "speedup": best_peer / figures["ms"],
                "share_of_limit": floor / figures["ms"],
            }
        summary = "{speedup:.2f}× the best peer, {share_of_limit:.0%} of the limit"
        print(case.name, flush=True)
        for name in filter(_is_ours, (*found, *row["errors"])):
            outcome = summary.format(**found[name]) if name in found else row["errors"][name]
            print(f"  {name}: {outcome}")
        rows.append(row)
    return {
        "passed": not any(_is_ours(name) for row in rows for name in row["errors"]),
        "copy_tb_per_s": bytes_per_ms / 1e9,
        "product_tflops": operations_per_ms / 1e9,
        "results": rows,
    }


def _is_ours(name: str) -> bool:
    return name.startswith(OURS)


def _limits(device: str) -> tuple[float, float]:
    """Bytes and bfloat16 operations in a millisecond, from a large copy and a large product."""
    side = 8 if device == "cpu" else 8192
    source = torch.randn(4, side, side, device=device)
    target, square = torch.empty_like(source), source[0].bfloat16()
    return (
        2 * source.nbytes / milliseconds(lambda: target.copy_(source), device),
        2 * side**3 / milliseconds(lambda: square @ square, device),
    )


def _contenders(case: Case, device: str) -> Iterator[tuple[str, Callable[[], Any], Setting]]:
    for name, call in case.contenders.items():
        yield name, call, nullcontext
    ours = case.contenders[OURS]
    if case.op is not None:
        # A rehearsal lets the CPU's kernels stand in for CUDA's.
        yield f"{OURS}, cuda", ours, partial(ff.backend, "cpu" if device == "cpu" else "cuda")
        yield f"{OURS}, triton", ours, partial(ff.backend, "triton")
    if case.op in (None, "feed_forward") and cuda_library.runs_hopper_products(
        torch.device(device)
    ):
        yield f"{OURS}, Hopper", ours, ff.hopper_products


def _figures(call: Callable[[], Any], device: str) -> dict[str, float]:
    figures = {"first_call_ms": wall_milliseconds(call, device, repeats=1)}
    if device != "cpu":
        for _ in range(3):  # graphs, ours and torch's, are recorded in later calls
            call()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        figures["peak_mb"] = (torch.cuda.max_memory_allocated() - before) / 1e6
        figures["host_ms"] = host_milliseconds(call)
    return figures | {"ms": milliseconds(call, device), "wall_ms": wall_milliseconds(call, device)}


def faster_backends(rows: list[Row]) -> dict[str, Any]:
    """gpu_defaults.json with the faster of CUDA and Triton, by their mean log ratio."""
    lead: dict[tuple[str, str], float] = defaultdict(float)
    for row in rows:
        cuda, triton = (row["contenders"].get(f"{OURS}, {name}") for name in ("cuda", "triton"))
        if cuda and triton:
            figure = "wall_ms" if row["kind"] == "small" else "ms"
            lead[row["op"], row["kind"]] += math.log(triton[figure] / cuda[figure])
    table = copy.deepcopy(backends.GPU_DEFAULTS)
    for op, kinds in table.items():
        for kind in kinds:
            if (key := (_FOLLOWS.get(op, op), kind)) in lead:
                kinds[kind] = "cuda" if lead[key] >= 0 else "triton"
    return {"backends": table, "passed_on_a_gpu": backends.PASSED_ON_A_GPU}


def draw(rows: list[Row], title: str, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(10, 1.5 + 0.25 * len(rows)), layout="constrained")
    for name in dict.fromkeys(name for row in rows for name in row["contenders"] if _is_ours(name)):
        speedups = [row["contenders"].get(name, {}).get("speedup", math.nan) for row in rows]
        axes.plot(speedups, [row["case"] for row in rows], "o", label=name)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xscale="log", xlabel="speed, relative to the best peer", title=title)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=110)
