"""Reaching the ops that csrc/bindings registers, with as little in between as possible."""

from collections.abc import Callable
from typing import Any

import torch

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
