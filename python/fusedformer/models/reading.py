"""A caller's word to a stack about how much of its output will be read.

It is kept per thread and lasts for one call, so that other users of the same stack still get every
position. It cannot travel as a keyword, which several models and wrappers drop.
"""

from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any

import torch
from torch import nn


class Reading(Enum):
    FIRST = auto()  # each sample's first position, even if it is padding
    FIRST_REAL = auto()  # each sample's first real token
    REAL = auto()  # the tokens that the mask shows


_word: ContextVar[tuple[nn.Module, Reading, bool] | None] = ContextVar("reading", default=None)


def call_reading(
    stack: nn.Module | None, reading: Reading, call: Callable[[], Any], once: bool = True
) -> Any:
    """`call()`, which reads only so much from `stack`: in its first use, or else in all of them."""
    if stack is None or torch.compiler.is_compiling():
        return call()
    token = _word.set((stack, reading, once))
    try:
        return call()
    finally:
        _word.reset(token)


def take_reading(stack: nn.Module) -> Reading | None:
    word = None if torch.compiler.is_compiling() else _word.get()
    if word is None or word[0] is not stack:
        return None
    if word[2]:
        _word.set(None)
    return word[1]
