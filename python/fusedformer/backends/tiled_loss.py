"""A projection and its cross-entropy, a tile of rows at a time, on any backend's kernels.

A tile's logits become their own gradient in place, which then meets the weight and the input.
"""

from typing import Any

import torch
from torch import Tensor

# Each tile reads and writes the whole of the weight's gradient. So many rows make that cheap.
_ROWS_ON_A_CPU, _ROWS_ON_A_GPU = 512, 4096
_LEAST_LOGITS, _MOST_LOGITS = 1 << 19, 1 << 28


def linear_cross_entropy(
    kernels: Any,
    x: Tensor,
    linear_weight: Tensor | None,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    factors: Tensor | None,
    losses: Tensor,
    grads: list[Any],
    ignore_index: int,
    smoothing: float,
) -> None:
    """Fills each row's loss, and those of `grads` that are not None: the gradients of
    `(factors * losses).sum()` for the first three. Without `linear_weight`, `x` is the logits."""
    classes = x.shape[1] if linear_weight is None else len(linear_weight)
    # Finding the rows that count would make a GPU wait.
    counted = _counted_rows(target, classes, ignore_index) if x.is_cpu else None
    count, options = len(x if counted is None else counted), (ignore_index, smoothing)
    if count and linear_weight is None:
        kernels.cross_entropy(x, target, weight, factors, losses, grads[0], *options)
        return
    if counted is not None or not count:
        for result in (losses, *grads[: 1 if count else 3]):
            if result is not None:
                result.zero_()
    if not count:
        return

    most = max(_ROWS_ON_A_CPU if x.is_cpu else _ROWS_ON_A_GPU, _LEAST_LOGITS // classes)
    most = min(most, max(1, _MOST_LOGITS // classes))
    tiles = -(-count // most)
    height = -(-count // tiles)
    buffer, grad_x = x.new_empty(height, classes), grads[0]
    totals = [_total_for(grad, tiles) for grad in grads[1:]]
    for first in range(0, count, height):
        rows: Any = slice(first, first + height)
        rows = rows if counted is None else counted[rows]
        inputs = x[rows]
        logits, tile_losses = buffer[: len(inputs)], losses.new_empty(len(inputs))
        kernels.linear(inputs, linear_weight, linear_bias, logits, None, 0)
        grad = logits if any(wanted is not None for wanted in grads) else None
        tile_factors = None if factors is None else factors[rows]
        kernels.cross_entropy(
            logits, target[rows], weight, tile_factors, tile_losses, grad, *options
        )
        losses[rows] = tile_losses
        if grad is not None:
            grad_inputs = _go_back(
                kernels, inputs, linear_weight, grad, grad_x is not None, totals, first == 0
            )
            if grad_x is not None:
                grad_x[rows] = grad_inputs
    for grad, total in zip(grads[1:], totals, strict=True):
        if total is not grad:
            grad.copy_(total)


def _counted_rows(target: Tensor, classes: int, ignore_index: int) -> Tensor | None:
    """None for all."""
    values = target.numpy()  # NumPy is several times quicker than torch on so little
    counts = values != ignore_index
    if (strays := values[counts & ((values < 0) | (values >= classes))]).size:
        raise IndexError(
            f"linear_cross_entropy: target must be a class from 0 to {classes - 1}, or "
            f"ignore_index ({ignore_index}), but holds {int(strays[0])}"
        )
    return None if counts.all() else torch.from_numpy(counts.nonzero()[0])


def _total_for(grad: Tensor | None, tiles: int) -> Tensor | None:
    if grad is None or tiles == 1 or grad.dtype is torch.float32:
        return grad
    return torch.empty_like(grad, dtype=torch.float32)


def _go_back(
    kernels: Any, x: Tensor, weight: Any, grad: Tensor, for_x: bool, totals: list[Any], starts: bool
) -> Tensor | None:
    """Adds to the totals of the weight's and the bias's gradients, and returns that of `x`."""
    if totals[0] is not None:
        kernels.add_product(grad.t(), x, totals[0], starts)
    needs = for_x, False, totals[1] is not None
    grad_x, _, grad_bias = kernels.products_backward(x, [grad], [weight], needs)
    if grad_bias is not None:
        (totals[1].copy_ if starts else totals[1].add_)(grad_bias)
    return grad_x
