"""torch.compile as a contender."""

from typing import Any

import torch

SECONDS_TO_COMPILE = 200


def compile_afresh(function: Any, mode: str, rehearse: bool) -> Any:
    """For the very shapes of the next call. A rehearsal only traces."""
    torch.compiler.reset()
    if rehearse:
        return torch.compile(function, dynamic=False, backend="eager")
    return torch.compile(function, dynamic=False, mode=mode)
