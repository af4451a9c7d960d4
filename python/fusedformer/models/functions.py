"""torch's products, norms and attention on our kernels, for code that we do not know.

Each function takes the arguments of its namesake in `torch.nn.functional`, and returns None where
torch's own should run: because it is as fast, or because only it understands the arguments.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, strided

from fusedformer import backends
from fusedformer.ops import tracing
from fusedformer.ops.add_norm import add_layer_norm, add_rms_norm
from fusedformer.ops.arguments import ArgumentError
from fusedformer.ops.attention import attention
from fusedformer.ops.linear import linear as fused_linear
from fusedformer.ops.tracing import PLAIN_TENSORS

# A node of ours in the autograd graph costs about 40 µs more than one of torch's, there and back.
# With gradients, these are the least multiply-adds, and elements of a norm, that win that back.
_LEAST_PRODUCT, _LEAST_NORM = 1 << 24, 1 << 16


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


def _is_worth_a_node(work: int, least: int, *tensors: Tensor | None) -> bool:
    if not is_grad_enabled() or backends.forced is not None or torch.compiler.is_compiling():
        return True
    return work >= least or not any(x is not None and x.requires_grad for x in tensors)


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    """On a GPU a product with nothing to fuse into it is cuBLAS's."""
    if not _takes(input, weight, bias, under_compile=True):
        return None
    if not (input.is_cpu or backends.forced) or weight.dim() != 2:
        return None
    if not _is_worth_a_node(input.numel() * weight.shape[0], _LEAST_PRODUCT, input, weight, bias):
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
        and _is_worth_a_node(
            x.numel(), _LEAST_NORM if x.is_cpu else backends.SMALL, x, weight, bias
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
    return add_layer_norm(input, None, weight, bias, eps)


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
