"""The kernels of csrc/cuda, and which products they leave to cuBLAS."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.backends import WIDEST_HEAD, cuda_library, tiled_loss, torch_products
from fusedformer.backends.private_ops import private_op

cuda_library.load()
cuda_library.use_hopper(backends.uses_hopper)
_this = sys.modules[__name__]


def _kernel(name: str) -> Callable[..., Any]:
    return private_op(f"{name}_cuda", torch.OutOfMemoryError)


softmax_forward = _kernel("softmax_forward")
softmax_backward = _kernel("softmax_backward")
add_norm_forward = _kernel("add_norm_forward")
add_norm_backward = _kernel("add_norm_backward")
cross_entropy = _kernel("cross_entropy")
rotary = _kernel("rotary")
activation_forward = _kernel("activation_forward")
activation_backward = _kernel("activation_backward")
attention_forward = _kernel("attention_forward")
softmax_direct = _kernel("softmax_direct")
add_norm_direct = _kernel("add_norm_direct")
_attention_direct = _kernel("attention_direct")
_linear_direct = _kernel("linear_direct")
_attention_backward = _kernel("attention_backward")
_linear = _kernel("linear")
_qkv = _kernel("qkv")
_hidden_backward = _kernel("hidden_backward")
_sum_rows = _kernel("sum_rows")
_products_backward = _kernel("products_backward")
layers = _kernel("layers")
layer_forward = _kernel("layer_forward")
layer_backward = _kernel("layer_backward")

add_product = torch_products.add_product
linear_cross_entropy = partial(tiled_loss.linear_cross_entropy, _this)

# Multiply-adds that take an H100 about as long as two more calls of cuBLAS take its host.
_LAUNCH_BOUND = 1 << 32
# On an H200 that is 1,900 of bert-base's tokens, whose layer takes the general kernel 0.2 ms.
_WORK_FOR_A_MULTIPROCESSOR = 1 << 23
# One weight's gradient takes cuBLAS 0.5 to 0.75 of our time. Up to here that is a few microseconds,
# and the calls that ours saves the host matter more.
_MOST_ROWS_IN_BACKWARD = 1024


def _can_multiply(x: Tensor) -> bool:
    return x.dtype is not torch.float32 and cuda_library.problem(x.get_device(), True) is None


def _is_as_fast_as_cublas(x: Tensor) -> bool:
    """Even at a large product with nothing fused into it."""
    return x.dtype is not torch.float32 and has_hopper_products(x.device)


def has_hopper_products(device: torch.device) -> bool:
    return backends.uses_hopper and cuda_library.runs_hopper_products(device)


def _has_rows(x: Tensor, most: int) -> bool:
    return x.dim() > 0 and x.numel() <= most * x.shape[-1]


def suits_layers(x: Tensor, query_weight: Tensor, head_size: int) -> bool:
    """Its products are all our own. Without Hopper's they are slower than cuBLAS's, and serve only
    while the card would otherwise wait for the host."""
    is_quickest = _is_as_fast_as_cublas(x) or x.numel() * x.shape[-1] <= _most_work(x.device)
    return is_quickest and head_size <= WIDEST_HEAD["cuda"] and _can_multiply(x)


def _most_work(device: torch.device) -> int:
    """Of tokens times the square of their width."""
    if backends.forced == "cuda":
        return _LAUNCH_BOUND // 2
    return _WORK_FOR_A_MULTIPROCESSOR * _multiprocessors(device)


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def linear_direct(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int) -> Tensor | None:
    """A bare product is cuBLAS's, unless it has so few rows that the cheaper call matters more."""
    is_ours = _has_rows(x, backends.SMALL_ROWS if activation else 32)
    return _linear_direct(x, weight, bias, activation) if is_ours and _can_multiply(x) else None


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, pre: Tensor | None, activation: int
) -> None:
    if _can_multiply(x) if activation else _is_as_fast_as_cublas(x):
        _linear(x.contiguous(), weight, bias, out, pre, activation)
    else:
        torch_products.linear(_this, x, weight, bias, out, pre, activation)


def qkv(x: Tensor, *tensors: Any) -> None:
    is_small = 3 * x.numel() * len(tensors[0]) <= _LAUNCH_BOUND
    if _can_multiply(x) if is_small else _is_as_fast_as_cublas(x):
        _qkv(x.contiguous(), *tensors)
    else:
        torch_products.qkv(x, *tensors)


def feed_forward(x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, *rest: Any) -> None:
    if not _can_multiply(x):
        torch_products.feed_forward(_this, x, w1, b1, w2, *rest)
        return
    b2, up, seed, out, pre, gate, activation, dropout_p = rest
    hidden = x.new_empty((x.shape[:-1].numel(), len(w1)))
    if up is not None:  # each element of the gate is read just before its place is written
        linear(x, up, None, gate := hidden if gate is None else gate, None, 0)
    _linear(x.contiguous(), w1, b1, hidden, pre, activation, gate, seed, dropout_p)
    linear(hidden, w2, b2, out, None, 0)


def _summed(x: Tensor) -> Tensor:
    _sum_rows(x, out := x.new_empty(x.shape[1]))
    return out


products_backward_on_cublas = partial(torch_products.products_backward, sum_rows=_summed)


def products_backward(
    x: Tensor, grads: Sequence[Tensor], weights: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor | None]:
    if _is_as_fast_as_cublas(x) and _has_rows(x, _MOST_ROWS_IN_BACKWARD):
        found = [x.new_empty(x.shape) if needs[0] else None]
        for index, weight in enumerate(weights):
            found.append(torch_products.laid_out_like(weight) if needs[2 * index + 1] else None)
            found.append(x.new_empty(len(weight)) if needs[2 * index + 2] else None)
        if _products_backward(x, [grad.contiguous() for grad in grads], weights, *found):
            return found
    return products_backward_on_cublas(x, grads, weights, needs)


def hidden_backward(grad_out: Tensor, *rest: Any) -> None:
    if _can_multiply(grad_out):
        _hidden_backward(grad_out.contiguous(), *rest)
    else:
        torch_products.hidden_backward(
            torch_products.add_product, activation_backward, grad_out, *rest
        )


def attention_direct(*args: Any) -> Tensor | None:
    try:
        return _attention_direct(*args)
    except torch.OutOfMemoryError:
        return None


def attention_backward(
    grad_out: Tensor, saved: tuple[Any, ...], grads: list[Any], *options: Any
) -> None:
    if saved[0].shape[1] == 0:  # keys that no head of queries reads
        torch._foreach_zero_([grad for grad in grads if grad is not None])
        return
    grad_bias = written = grads[3]
    if grad_bias is not None:
        written = grad_bias if grad_bias.is_contiguous() else grad_bias.new_empty(grad_bias.shape)
    is_table = written is not None and saved[4] is not None
    _attention_backward(
        grad_out, *saved, *grads[:3], written[:, None] if is_table else written, *options
    )
    if written is not grad_bias:
        grad_bias.copy_(written)
