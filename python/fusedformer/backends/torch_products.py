"""Products left to torch's own libraries, with one fused elementwise kernel after them.

`elementwise` is the backend that has that kernel.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def add_product(a: Tensor, b: Tensor, total: Tensor, starts: bool = False) -> None:
    if total.dtype is a.dtype:
        total.addmm_(a, b, beta=0 if starts else 1)
    else:
        (total.copy_ if starts else total.add_)(a.mm(b))


def product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    count = x.shape[:-1].numel()
    rows, result = x.reshape(count, x.shape[-1]), out.view(count, out.shape[-1])
    if bias is None:
        torch.mm(rows, weight.t(), out=result)
    else:
        torch.addmm(bias, rows, weight.t(), out=result)
    return out


def _is_by_columns(weight: Tensor) -> bool:
    """A gradient is laid out like its weight, so that autograd need not copy it."""
    return weight.stride(0) < weight.stride(1)


def laid_out_like(weight: Tensor) -> Tensor:
    shape = weight.shape
    return weight.new_empty(shape[::-1]).t() if _is_by_columns(weight) else weight.new_empty(shape)


def products_backward(
    x: Tensor,
    grads: Sequence[Tensor],
    weights: Sequence[Tensor],
    needs: Sequence[bool],
    sum_rows: Callable[[Tensor], Tensor] = lambda x: x.sum(0),
) -> list[Tensor | None]:
    count = math.prod(x.shape[:-1])  # Size.numel would fix a symbolic size
    rows, grad_x = x.reshape(count, x.shape[-1]), None
    found: list[Tensor | None] = []
    for index, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
        grad = grad.reshape(count, grad.shape[-1])
        if needs[0]:
            grad_x = grad.mm(weight) if grad_x is None else grad_x.addmm_(grad, weight)
        if not needs[2 * index + 1]:
            found.append(None)
        else:
            found.append(rows.t().mm(grad).t() if _is_by_columns(weight) else grad.t().mm(rows))
        found.append(sum_rows(grad) if needs[2 * index + 2] else None)
    return [None if grad_x is None else grad_x.view(x.shape), *found]


def linear(
    elementwise: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    pre: Tensor | None,
    activation: int,
) -> None:
    pre = product(x, weight, bias, out if pre is None else pre)
    if activation:
        elementwise.activation_forward(pre, None, None, out, activation, 0.0)


def qkv(x: Tensor, *tensors: Any) -> None:
    for weight, bias, out in zip(tensors[0:6:2], tensors[1:6:2], tensors[6:], strict=True):
        product(x, weight, bias, out)


def feed_forward(
    elementwise: Any,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    pre: Tensor | None,
    gate: Tensor | None,
    activation: int,
    dropout_p: float,
) -> None:
    hidden = x.new_empty((x.shape[:-1].numel(), len(w1)))
    if up is not None:
        gate = product(x, up, None, torch.empty_like(hidden) if gate is None else gate)
    pre = product(x, w1, b1, hidden if pre is None else pre)
    elementwise.activation_forward(pre, gate, seed, hidden, activation, dropout_p)
    product(hidden, w2, b2, out)


def hidden_backward(
    add_product: Any,
    activation_backward: Any,
    grad_out: Tensor,
    w2: Tensor,
    pre: Tensor,
    gate: Tensor | None,
    seed: Tensor | None,
    grad_pre: Tensor,
    *rest: Any,
) -> None:
    """`activation_backward` of `grad_out @ w2`."""
    add_product(grad_out, w2, grad_pre, starts=True)
    activation_backward(grad_pre, pre, gate, seed, grad_pre, *rest)
