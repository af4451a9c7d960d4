"""A whole encoder layer in one call, for inference on a CPU.

A short query spends a quarter of its time in Python if the ops are called one by one. This has no
reference and no backward of its own: where it does not apply, the caller runs those ops.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.backends import cpu
from fusedformer.ops.direct import is_direct


def encoder_layer(
    x: Tensor, parameters: Sequence[Any], mask: Tensor | None, cu_seq: Tensor | None, *options: Any
) -> Tensor | None:
    """None where it does not apply. csrc/bindings/encoder_layer.cpp lists the arguments."""
    if (
        not is_direct(x, *parameters, mask)
        or x.dtype not in backends.DTYPES
        or x.dim() != 3
        or parameters[0].dtype is not x.dtype
        or cpu.torch_multiplies_faster(x, parameters[0])
    ):
        return None
    x = x.contiguous()
    out = torch.empty_like(x)
    cpu.encoder_layer(x, *parameters, mask, cu_seq, out, *options)
    return out
