"""A row's cross-entropy and its gradient. csrc/common/cross_entropy.h has the arithmetic."""

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.triton.launch import Float, Int, Pointer, Tile, dense, launch, power_of_two
from fusedformer.triton.softmax import shift_for

_WIDEST_BLOCK = 4096


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    factors: Tensor | None,
    losses: Tensor,
    grad: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> None:
    classes = logits.shape[1]
    block = min(_WIDEST_BLOCK, power_of_two(classes))
    launch(
        _cross_entropy,
        len(logits),
        logits,
        *map(dense, (logits, target, weight, factors)),
        losses,
        grad,
        ignore_index,
        float(smoothing),
        classes,
        block,
        smoothing > 0,
        num_warps=max(1, block // 512),
    )


@triton.jit(do_not_specialize=["ignore_index"])
def _cross_entropy(
    logits: Pointer,
    targets: Pointer,
    weights: Pointer,
    factors: Pointer,
    losses: Pointer,
    grad: Pointer,
    ignore_index: Int,
    smoothing: Float,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    SMOOTHS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target, logits = tl.load(targets + row), logits + row * CLASSES
    counts = (target != ignore_index) & (target >= 0) & (target < CLASSES)
    instead = tl.where(target == ignore_index, 0.0, float("nan"))
    width, target = tl.where(counts, CLASSES, 0), tl.where(counts, target, 0)
    chosen = tl.where(counts, tl.load(logits + target).to(tl.float32), 0.0)

    # The sum is relative to the largest logit so far, and the gaps to the chosen one.
    largest, total = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32)
    sum_of_weights, gaps = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, CLASSES, BLOCK):
        col = first + tl.arange(0, BLOCK)
        inside = col < width
        x = tl.load(logits + col, inside, other=-float("inf")).to(tl.float32)
        grown = tl.maximum(largest, tl.max(x, 0))
        shift = shift_for(grown)
        total, largest = total * tl.exp(largest - shift) + tl.sum(tl.exp(x - shift), 0), grown
        if SMOOTHS:
            weight = _weight(weights, col, inside)
            sum_of_weights += tl.sum(weight, 0)
            gaps += tl.sum(weight * (chosen - tl.where(inside, x, chosen)), 0)
    largest, total = tl.where(counts, largest, 0.0), tl.where(counts, total, 1.0)

    smoothing = tl.cast(smoothing, tl.float32)
    on_target, on_each = 1 - smoothing, smoothing / CLASSES
    if weights is not None:
        on_target *= tl.load(weights + target).to(tl.float32)
    mass = on_target + on_each * sum_of_weights
    loss = mass * (largest - chosen + tl.log(total)) + on_each * gaps
    tl.store(losses + row, tl.where(counts, loss, instead))
    if grad is not None:
        tl.debug_barrier()  # the gradient may overwrite the chosen logit
        factor = 1.0 if factors is None else tl.load(factors + row).to(tl.float32)
        for first in range(0, CLASSES, BLOCK):
            col = first + tl.arange(0, BLOCK)
            inside = col < width
            x = tl.load(logits + col, inside, other=0.0).to(tl.float32)
            own = tl.where(col == target, on_target, 0.0)
            if SMOOTHS:
                own += on_each * _weight(weights, col, inside)
            result = factor * (tl.exp(tl.where(inside, x - largest, 0.0)) * (mass / total) - own)
            tl.store(grad + row * CLASSES + col, tl.where(inside, result, instead), col < CLASSES)


@triton.jit
def _weight(weights: Pointer, col: Tile, inside: Tile) -> Tile:
    if weights is None:
        weight = tl.where(inside, 1.0, 0.0)
    else:  # Triton 3.6 compiles what follows a return
        weight = tl.load(weights + col, inside, other=0.0).to(tl.float32)
    return weight
