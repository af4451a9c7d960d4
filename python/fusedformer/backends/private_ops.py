"""Reaching the ops that csrc/bindings registers, with as little in between as possible."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("fusedformer", "FRAGMENT")


def private_op(name: str) -> Callable[..., Any]:
    # Autograd is handled above the kernels, so the dispatcher's default handler is wasted time.
    for key in ("Autograd", "ADInplaceOrView"):
        _library.impl(name, torch.library.fallthrough_kernel, key)
    return getattr(torch.ops.fusedformer, name).default._op
