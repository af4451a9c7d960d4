"""Telling a stack how much of its output will be read.

A keyword cannot carry this, because several models and wrappers drop it. So it is kept per thread
for the length of the reader's call, and holds only for uses of the stack that the libraries' own
code makes. A hook or a logits processor that runs the stack meanwhile gets every position.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any

import torch
from torch import nn

from fusedformer.nn.provenance import is_library


class Reading(Enum):
    FIRST = auto()  # each sample's first position, even if it is padding
    FIRST_REAL = auto()  # each sample's first real token
    REAL = auto()  # the tokens that the mask shows


_current: ContextVar[tuple[nn.Module | None, Reading | None]] = ContextVar(
    "reading", default=(None, None)
)


def call_reading(stack: nn.Module | None, reading: Reading, call: Callable[[], Any]) -> Any:
    """`call()`, which reads only so much from `stack`."""
    if torch.compiler.is_compiling():
        return call()
    token = _current.set((stack, reading))
    try:
        return call()
    finally:
        _current.reset(token)


def reading_of(stack: nn.Module) -> Reading | None:
    if torch.compiler.is_compiling():
        return None
    read, reading = _current.get()
    if read is not stack:
        return None
    frame: Any = sys._getframe()
    while frame is not None and is_library(frame.f_globals.get("__name__", "")):
        if frame.f_code is call_reading.__code__:
            return reading
        frame = frame.f_back
    return None
