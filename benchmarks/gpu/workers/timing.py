"""Timing on a GPU, or once on the CPU for a rehearsal."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.gpu.worker import Worker

Call = Callable[[], Any]

_FEWEST_REPEATS, _MOST_REPEATS, _ENOUGH_SECONDS = 7, 101, 0.05


def warm_up(call: Call, device: str) -> Any:
    """The result of a call that runs as later ones will. Graphs are recorded in the first few."""
    for _ in range(0 if device == "cpu" else 3):
        call()
    return call()


def measure_alone(worker: Worker, call: Call) -> dict[str, float]:
    """`ms` is the card's time, `wall_ms` that to the result, and `host_ms` that to the return."""
    if worker.rehearse:
        worker.wait_to_time()
        return dict.fromkeys(("ms", "wall_ms"), milliseconds(call, worker.device))
    wait_to_time(worker)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    peak_mb = (torch.cuda.max_memory_allocated() - before) / 1e6
    card_ms = milliseconds(call, worker.device)  # first, because it also wakes the card's clocks
    return {"ms": card_ms, "peak_mb": peak_mb, **_host_and_wall_milliseconds(call)}


def wait_to_time(worker: Worker) -> None:
    """Leaves no work on the card, and no cached memory, for another worker's turn to meet."""
    if not worker.rehearse:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    worker.wait_to_time()


def milliseconds(call: Call, device: str) -> float:
    """The card's time for a call, by events and with a cold L2."""
    if device == "cpu":
        start = time.perf_counter()
        call()
        return 1e3 * (time.perf_counter() - start)
    from triton.testing import do_bench

    return do_bench(call, warmup=10, rep=40, return_mode="median")


def _host_and_wall_milliseconds(call: Call) -> dict[str, float]:
    host: list[float] = []
    wall: list[float] = []
    torch.cuda.synchronize()
    while len(wall) < _FEWEST_REPEATS or (
        len(wall) < _MOST_REPEATS and sum(wall) < _ENOUGH_SECONDS
    ):
        start = time.perf_counter()
        call()
        host.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        wall.append(time.perf_counter() - start)
    return {"host_ms": 1e3 * statistics.median(host), "wall_ms": 1e3 * statistics.median(wall)}
