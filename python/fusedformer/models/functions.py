"""torch's products, norms and attention on our kernels, for code that we do not know.

Each function takes the arguments of its namesake in `torch.nn.functional`, and returns None where
torch's own should run: because it is as fast, or because only it understands the arguments.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, strided

from fusedformer import backends
from fusedformer.backends import cpu
from fusedformer.ops import tracing
from fusedformer.ops.add_norm import add_layer_norm, add_rms_norm, is_small_layer_norm
from fusedformer.ops.arguments import ArgumentError
from fusedformer.ops.attention import attention
from fusedformer.ops.linear import linear as fused_linear
from fusedformer.ops.tracing import PLAIN_TENSORS

# The least work that wins back our Python: about 5 µs for a call, and 40 µs for an autograd node.
# These count multiply-adds. Each pair is without and with gradients.
_LEAST_PRODUCT, _LEAST_HALF_PRODUCT = (1 << 19, 1 << 22), (1 << 19, 1 << 28)
# A narrower product leaves most of a vector's lanes empty.
_LEAST_WIDTH = 16


def leaves_product_to_torch(x: Tensor, weight: Tensor) -> bool:
    """Whether torch's is as fast. On a GPU it is, with nothing to fuse into the product."""
    if backends.forced is not None or not x.is_cpu:
        return backends.forced is None
    if x.numel() * weight.shape[0] < _LEAST_PRODUCT[0] or weight.shape[-1] < _LEAST_WIDTH:
        return True
    trains = is_grad_enabled() and (weight.requires_grad or x.requires_grad)
    if cpu.torch_is_as_fast_alone(x, weight, trains):
        return True
    if not trains:
        return False
    least = _LEAST_PRODUCT if x.dtype is torch.float32 else _LEAST_HALF_PRODUCT
    return x.numel() * weight.shape[0] < least[1] or weight.shape[0] < _LEAST_WIDTH


def _takes(x: Any, *weights: Any, under_compile: bool = False) -> bool:
    if type(x) not in PLAIN_TENSORS or x.dtype not in backends.DTYPES:
        return False
    if (active := tracing.active()) is not None and (
        active.observer or active.needs_plain_ops or (active.hides_values and not under_compile)
    ):
        return False
    for weight in weights:
        if weight is not None and (
            type(weight) not in PLAIN_TENSORS or weight.layout is not strided
        ):
            return False
    return x.layout is strided and not x.is_nested and backends.forced != backends.TORCH


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if not _takes(input, weight, bias, under_compile=True) or weight.dim() != 2:
        return None
    # Under a compiler, a test of the size would become a guard.
    if (
        not input.is_cpu
        if torch.compiler.is_compiling()
        else leaves_product_to_torch(input, weight)
    ):
        return None
    try:
        return fused_linear(input, weight, bias)
    except ArgumentError:
        return None


def suits_norm(x: Any, weight: Any, bias: Any, width: int) -> bool:
    """A compiler fuses a norm with its neighbours, and torch may keep an input's strides."""
    return (
        _takes(x, weight, bias)
        and x.shape[-1:] == (width,)
        and x.is_contiguous()
        and all(
            y is None or (y.dtype is x.dtype and y.shape == (width,) and y.device == x.device)
            for y in (weight, bias)
        )
    )


def layer_norm(
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if len(normalized_shape) != 1 or not suits_norm(input, weight, bias, normalized_shape[0]):
        return None
    return None if is_small_layer_norm(input) else add_layer_norm(input, None, weight, bias, eps)


def rms_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Tensor | None:
    if len(normalized_shape) != 1 or not suits_norm(input, weight, None, normalized_shape[0]):
        return None
    if eps is None and input.dtype is not torch.float32:
        return None  # the default differs between versions of torch
    return add_rms_norm(input, None, weight, torch.finfo(torch.float32).eps if eps is None else eps)


def scaled_dot_product_attention(
    query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Tensor | None:
    if not _takes(query, key, value):
        return None
    try:
        return attention(query, key, value, *args, **kwargs)
    except ArgumentError:
        return None
