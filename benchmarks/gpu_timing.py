"""Timing on a GPU, or once on the CPU for a rehearsal."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch


def milliseconds(call: Callable[[], Any], device: str) -> float:
    """The card's time for a call, by events and with a cold L2."""
    if device == "cpu":
        return wall_milliseconds(call, device)
    from triton.testing import do_bench

    return do_bench(call, warmup=10, rep=50, return_mode="median")


def wall_milliseconds(call: Callable[[], Any], device: str, repeats: int = 21) -> float:
    """The time from a call to its result, which for small inputs is the host's."""
    times = []
    for _ in range(1 if device == "cpu" else repeats):
        start = time.perf_counter()
        call()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def host_milliseconds(call: Callable[[], Any]) -> float:
    """The time until a call returns, with the card idle before it."""
    times = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
