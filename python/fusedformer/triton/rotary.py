"""Rotary positions and the norm of each head before them. A program takes one token's heads."""

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.triton.launch import (
    Float,
    Int,
    Pointer,
    Tile,
    ceil_div,
    dense,
    launch,
    power_of_two,
)

_MOST_ELEMENTS = 2048


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    out: Tensor,
    eps: float,
    is_transposed: bool,
) -> None:
    if x.numel() == 0:
        return
    size = cos.shape[-1]
    rows = x.reshape(-1, x.shape[-1])
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    heads, half = rows.shape[1] // size, power_of_two(size // 2)
    block = min(power_of_two(heads), max(1, _MOST_ELEMENTS // half))
    launch(
        _rotary,
        len(rows) * ceil_div(heads, block),
        x,
        rows,
        cos.contiguous(),
        sin.contiguous(),
        dense(weight),
        out,
        rows.stride(0) if len(rows) > 1 else rows.shape[1],
        cos.numel() // size,
        float(eps),
        heads,
        block,
        size // 2,
        half,
        is_transposed,
        num_warps=max(1, min(8, block * half // 256)),
        maxnreg=128,  # or ptxas spills to stay at 40
    )


@triton.jit(do_not_specialize=["positions"])
def _rotary(
    x: Pointer,
    cos: Pointer,
    sin: Pointer,
    weight: Pointer,
    out: Pointer,
    row_stride: Int,
    positions: Int,
    eps: Float,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    blocks = (HEADS + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    head = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[:, None]
    col = tl.arange(0, PADDED)[None, :]
    inside, low = (head < HEADS) & (col < HALF), head * (2 * HALF) + col
    a, b = _halves(x + row * row_stride + low, inside, HALF)
    if weight is not None:
        mean_square = tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF)
        factor = tl.rsqrt(mean_square + tl.cast(eps, tl.float32))
        weight_a, weight_b = _halves(weight + col, col < HALF, HALF)
        a, b = a * factor * weight_a, b * factor * weight_b
    angle = row % positions * (2 * HALF) + col
    cos_a, cos_b = _halves(cos + angle, col < HALF, HALF)
    b_to_a, a_to_b = _halves(sin + angle, col < HALF, HALF)
    b_to_a = -b_to_a
    if TRANSPOSED:
        b_to_a, a_to_b = a_to_b, b_to_a
    at = out + row * (HEADS * 2 * HALF) + low
    tl.store(at, a * cos_a + b * b_to_a, inside)
    tl.store(at + HALF, b * cos_b + a * a_to_b, inside)


@triton.jit
def _halves(low: Tile, inside: Tile, HALF: tl.constexpr) -> tuple[Tile, Tile]:
    return (
        tl.load(low, inside, other=0.0).to(tl.float32),
        tl.load(low + HALF, inside, other=0.0).to(tl.float32),
    )
