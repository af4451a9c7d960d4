"""A whole encoder layer in one call, for inference.

A short query spends much of its time in Python if the ops are called one by one: a quarter on a
CPU, and more on a GPU. This has no reference and no backward of its own: where it does not apply,
the caller runs those ops.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.ops.direct import direct_kernels


def encoder_layer(
    x: Tensor,
    parameters: Sequence[Any],
    mask: Tensor | None,
    cu_seq: Tensor | None,
    longest: int,
    head_size: int,
    *options: Any,
) -> Tensor | None:
    """None where it does not apply. csrc/bindings/encoder_layer.cpp lists the arguments."""
    kernels = direct_kernels("linear", x, *parameters, mask)
    if (
        kernels is None
        or any(direct_kernels(op, x) is not kernels for op in ("attention", "add_layer_norm"))
        or x.dtype not in backends.DTYPES
        or x.dim() != 3
        or parameters[0].dtype is not x.dtype
        or not kernels.suits_encoder_layer(x, parameters[0], head_size)
    ):
        return None
    x = x.contiguous()
    out = torch.empty_like(x)
    kernels.encoder_layer(x, *parameters, mask, cu_seq, out, longest, head_size, *options)
    return out
