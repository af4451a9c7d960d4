"""Timing contenders in turn, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from fusedformer.backends.cpu import extension

Contenders = Mapping[str, Callable[[], Any]]

_TURN_SECONDS = 0.1
# Long enough for the previous contender's threads to stop spinning.
_PAUSE_SECONDS = 0.05


def race(
    contenders: Contenders, rounds: int, haste: float = 1, warm: bool = False
) -> dict[str, float]:
    """Seconds a call for each contender: the median over its turns of the median in a turn.

    `haste` shortens the turns and the pauses. Unless they are `warm`, all are called once first.
    """
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for call in () if warm else contenders.values():
        call()
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(_PAUSE_SECONDS / haste)
            turns[name].append(_turn(call, _TURN_SECONDS / haste))
    return {name: statistics.median(times) for name, times in turns.items()}


def _turn(call: Callable[[], Any], seconds: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class MultiplyAddLimit:
    """A contender that only multiplies and adds in registers: the machine's limit."""

    def __call__(self) -> None:
        self.operations = extension.multiply_add_loop(2_000_000)
