"""Reaching the ops that csrc/bindings registers, with as little in between as possible."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

_library = torch.library.Library("fusedformer", "FRAGMENT")
# As in csrc/common/errors.h.
_REFUSED, _NO_MEMORY = "refused: ", "fusedformer cannot allocate"


def private_op(name: str, out_of_memory: type[Exception] = MemoryError) -> Callable[..., Any]:
    # Autograd is handled above the kernels, so the dispatcher's default handler is wasted time.
    for key in ("Autograd", "ADInplaceOrView"):
        _library.impl(name, torch.library.fallthrough_kernel, key)
    op = getattr(torch.ops.fusedformer, name).default._op

    def run(*args: Any) -> Any:
        try:
            return op(*args)
        except RuntimeError as error:
            text = str(error)
            if text.startswith(_REFUSED):
                raise ValueError(text.removeprefix(_REFUSED)) from None
            if text.startswith(_NO_MEMORY):
                raise out_of_memory(text) from None
            raise

    return run


def traceable_op(name: str) -> Callable[..., None]:
    """For one that only fills its arguments, and that no registered op wraps."""
    quick, op = private_op(name), getattr(torch.ops.fusedformer, name).default
    torch.library.register_fake(op, lambda *args: None, lib=_library)
    return lambda *args: (op if is_dynamo_compiling() else quick)(*args)
