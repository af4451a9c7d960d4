"""The SIMD kernels of csrc/cpu. The bindings in csrc/bindings give each one's arguments."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedformer.backends import tiled_loss, torch_products
from fusedformer.backends.private_ops import private_op, traceable_op

try:
    import fusedformer._C
except ImportError as error:
    raise ImportError(
        f"fusedformer's compiled extension is missing or does not load with torch "
        f"{torch.__version__} ({error}). Build it with `pip install .` in the source folder."
    ) from error

extension = fusedformer._C
if _requested := os.environ.get("FUSEDFORMER_CPU_ISA"):
    extension.select_instruction_set(_requested)


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Force the CPU kernels' instruction set, in the whole process."""
    previous = extension.active_instruction_set()
    extension.select_instruction_set(name)
    try:
        yield
    finally:
        extension.select_instruction_set(previous)


def _kernel(name: str) -> Callable[..., Any]:
    return private_op(f"{name}_cpu")


softmax_forward = _kernel("softmax_forward")
softmax_backward = _kernel("softmax_backward")
add_norm_forward = _kernel("add_norm_forward")
add_norm_backward = _kernel("add_norm_backward")
cross_entropy = _kernel("cross_entropy")
linear_cross_entropy = partial(tiled_loss.linear_cross_entropy, sys.modules[__name__])
rotary = _kernel("rotary")
activation_forward = _kernel("activation_forward")
activation_backward = _kernel("activation_backward")
attention_forward = _kernel("attention_forward")
softmax_direct = _kernel("softmax_direct")
add_norm_direct = _kernel("add_norm_direct")
_linear_direct = _kernel("linear_direct")
attention_direct = _kernel("attention_direct")
layers = _kernel("layers")
int8_linear = traceable_op("int8_linear_cpu")
int8_quantize = _kernel("int8_quantize")
_attention_backward = _kernel("attention_backward")
_linear = traceable_op("linear_cpu")
mixed_linear = _linear  # whose weight has another dtype than x
_qkv = _kernel("qkv")
_matmul = _kernel("matmul")
_products_backward = _kernel("products_backward")
_feed_forward = _kernel("feed_forward")

# A product with so many outputs for each input is taken for a projection onto a vocabulary. With
# few inputs, as an adapter has, finding its unused rows would take longer than multiplying them.
_LEAST_VOCABULARY, _LEAST_WIDTH = 10, 128
_HAS_BFLOAT16_PRODUCTS, _HAS_AMX = extension.has_avx512_bf16(), extension.has_amx()
_HAS_MKL_ON_AVX2 = torch.backends.mkl.is_available() and not extension.instruction_sets().get(
    "avx512", True
)


def torch_multiplies_faster(x: Tensor, weight: Tensor) -> bool:
    """For large bfloat16 products it can use AMX, and AVX512-BF16 in any layout and width."""
    return (
        x.dtype is torch.bfloat16
        and _HAS_BFLOAT16_PRODUCTS
        and x.dim() > 0
        and (_HAS_AMX or x.shape[-1] % 2 == 1 or not weight.is_contiguous())
        and x.numel() >= 48 * x.shape[-1]
        and x.numel() * weight.numel() > x.shape[-1] << 22
        and extension.active_instruction_set() == "avx512"
        and bool(torch.backends.mkldnn.enabled)
    )


def torch_is_as_fast_alone(x: Tensor, weight: Tensor, trains: bool) -> bool:
    """With AVX2, MKL's float32 product is up to a fifth faster than ours if the weight stays in L2,
    and in inference level with it on many rows."""
    return (
        _HAS_MKL_ON_AVX2
        and x.dtype is torch.float32
        and (weight.numel() <= 1 << 16 or (not trains and x.numel() >= 512 * x.shape[-1]))
    )


def suits_layers(x: Tensor, query_weight: Tensor, head_size: int) -> bool:
    return not torch_multiplies_faster(x, query_weight)


def add_product(a: Tensor, b: Tensor, total: Tensor, starts: bool = False) -> None:
    if torch_multiplies_faster(a, b.t()):
        torch_products.add_product(a, b, total, starts)
    else:
        _matmul(a, b, total, not starts)


def products_backward(
    x: Tensor, grads: Sequence[Tensor], weights: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor | None]:
    is_head = _LEAST_WIDTH <= x.shape[-1] <= len(weights[0]) // _LEAST_VOCABULARY
    if not is_head or len(weights) > 1 or not x.numel():
        return _gradients(x, grads, weights, needs)
    rows, grad = x.reshape(-1, x.shape[-1]), grads[0].reshape(-1, len(weights[0]))
    # A loss gives a token without a label a gradient of zeros.
    if 8 * (grad[:, 0] == 0).sum() < len(grad):
        return _gradients(x, grads, weights, needs)
    used = ((grad.amax(1) != 0) | (grad.amin(1) != 0)).nonzero()[:, 0]
    part, *others = _gradients(rows[used], [grad[used]], weights, needs)
    if part is None:
        return [None, *others]
    return [rows.new_zeros(rows.shape).index_copy_(0, used, part).view(x.shape), *others]


def _gradients(
    x: Tensor, grads: Sequence[Tensor], weights: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor | None]:
    # Each of these products has one operand that lies the other way.
    if x.dtype is torch.bfloat16 and torch_multiplies_faster(x, weights[0].t()):
        return torch_products.products_backward(x, grads, weights, needs)
    found = iter(_products_backward(x, grads, weights, _bits(tuple(needs))))
    return [next(found) if need else None for need in needs]


@cache
def _bits(flags: tuple[bool, ...]) -> int:
    return sum(flag << index for index, flag in enumerate(flags))


def linear_direct(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int) -> Tensor | None:
    if torch_multiplies_faster(x, weight):
        return None
    return _linear_direct(x, weight, bias, activation)


def linear(x: Tensor, weight: Tensor, *rest: Any) -> None:
    if torch_multiplies_faster(x, weight):
        torch_products.linear(sys.modules[__name__], x, weight, *rest)
    else:
        _linear(x, weight, *rest)


def qkv(x: Tensor, *tensors: Any) -> None:
    """`tensors` are three weights, each followed by its bias, and then three outputs."""
    (torch_products.qkv if torch_multiplies_faster(x, tensors[0]) else _qkv)(x, *tensors)


def feed_forward(x: Tensor, w1: Tensor, *rest: Any) -> None:
    if torch_multiplies_faster(x, w1):
        torch_products.feed_forward(sys.modules[__name__], x, w1, *rest)
    else:
        _feed_forward(x, w1, *rest)


def hidden_backward(*args: Any) -> None:
    torch_products.hidden_backward(add_product, activation_backward, *args)


def attention_backward(
    grad_out: Tensor, saved: tuple[Any, ...], grads: list[Tensor | None], *options: Any
) -> None:
    """Where heads share keys, values or a bias, the kernel leaves partial sums to add up."""
    query, _, _, bias, cu_seq_q = saved[:5]
    heads = query.shape[1]  # in both layouts
    grad_query, grad_key, grad_value, grad_bias = grads

    def per_head(grad: Tensor | None) -> Tensor | None:
        if grad is None or grad.shape[1] == heads:
            return grad
        return grad.new_empty(grad.shape[0], heads, *grad.shape[2:], dtype=torch.float32)

    key_sums, value_sums, bias_sums = per_head(grad_key), per_head(grad_value), None
    if grad_bias is not None:
        samples = query.shape[0] if cu_seq_q is None else cu_seq_q.numel() - 1
        shape = (1, 1, 1, 1, *bias.shape)[-4:] if cu_seq_q is None else (1, heads, 1, bias.shape[1])
        bias_sums = _bias_sums(shape, samples, heads)
        if bias.dtype != query.dtype:
            # A float32 gradient would show the rounding of a half-precision output.
            out = torch.empty_like(saved[7], dtype=torch.float32)
            attention_forward(*saved[:7], out, None, *options)
            saved = (*saved[:7], out, saved[8])
    _attention_backward(grad_out, *saved, grad_query, key_sums, value_sums, bias_sums, *options)

    for grad, sums in ((grad_key, key_sums), (grad_value, value_sums)):
        if grad is not None and sums is not None and sums is not grad:
            grad.copy_(sums.unflatten(1, (grad.shape[1], heads // grad.shape[1])).sum(2))
    if grad_bias is not None and bias_sums is not None:
        grad_bias.copy_(bias_sums.sum_to_size(shape).view(bias.shape))


def _bias_sums(shape: tuple[int, ...], samples: int, heads: int) -> Tensor:
    """Zeros for a bias's gradient, with enough copies of a shared one to occupy every thread."""
    threads = torch.get_num_threads()
    sample_groups, head_groups, rows, cols = shape
    if sample_groups == 1:
        sample_groups = max(1, min(samples, -(-threads // max(head_groups, 1))))
    if head_groups == 1:
        head_groups = max(1, min(heads, -(-threads // max(sample_groups, 1))))
    return torch.zeros(sample_groups, head_groups, rows, cols, dtype=torch.float32, device="cpu")
