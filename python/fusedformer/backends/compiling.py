"""Keeps torch.compile from tracing questions that the host answers."""

from collections.abc import Callable
from typing import Any


def constant_when_compiling[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing it takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
