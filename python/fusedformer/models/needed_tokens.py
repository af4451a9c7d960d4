"""Telling a stack how much of its output will be read.

A keyword cannot carry this, because several models and wrappers drop it. So it is kept per thread
for the length of a head's call, and holds only for uses of the stack that the libraries' own
code makes. A hook or a logits processor that runs the stack meanwhile gets every position.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any

import torch
from torch import nn

from fusedformer.layers.provenance import is_library


class NeededTokens(Enum):
    FIRST = auto()  # each sample's first position, even if it is padding
    FIRST_REAL = auto()  # each sample's first real token
    LAST = auto()  # each sample's last position, even if it is padding
    LAST_REAL = auto()
    REAL = auto()  # the tokens that the mask shows


_current: ContextVar[tuple[nn.Module | None, NeededTokens | None]] = ContextVar(
    "needed tokens", default=(None, None)
)


def call_needing(
    stack: nn.Module | None, needed: NeededTokens | None, call: Callable[[], Any]
) -> Any:
    """`call()`, which reads only so much from `stack`."""
    if torch.compiler.is_compiling():
        return call()
    token = _current.set((stack, needed))
    try:
        return call()
    finally:
        _current.reset(token)


def tokens_needed_from(stack: nn.Module) -> NeededTokens | None:
    if torch.compiler.is_compiling():
        return None
    target, needed = _current.get()
    if target is not stack:
        return None
    frame: Any = sys._getframe()
    while frame is not None and is_library(frame.f_globals.get("__name__", "")):
        if frame.f_code is call_needing.__code__:
            return needed
        frame = frame.f_back
    return None
