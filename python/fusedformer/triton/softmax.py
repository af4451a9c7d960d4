"""Masked softmax with dropout.

A program holds one tile in registers: several short rows, or a piece of a long row that it reads
twice. The row length picks the tile's shape inside the kernel, so a new length compiles nothing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.triton.dropout import dropout_for, keep_factor
from fusedformer.triton.launch import (
    Bundle,
    Float,
    Int,
    Pointer,
    Tile,
    ceil_div,
    launch,
    power_of_two,
)

# Elements in a tile: 4 a thread, or 16 where they can be loaded 16 bytes at a time.
_UNALIGNED_TILE = tl.constexpr(1024)
_NARROWEST = tl.constexpr(128)
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}


def softmax_forward(
    scores: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    probabilities: Tensor | None,
    scale: float,
    is_causal: bool,
    dropout_p: float,
) -> None:
    shape = (1, 1, 1, *scores.shape)[-4:]
    strides: Any = (0, 0, 0)
    if mask is not None:
        if mask.dim() == 0 or mask.shape[-1] != shape[3] or mask.stride(-1) != 1:
            mask = mask.expand(*mask.shape[:-1], shape[3]).contiguous()
        mask = (mask.view(torch.uint8) if mask.dtype == torch.bool else mask).expand(shape)
        strides = [
            0 if size == 1 else stride
            for size, stride in zip(shape[:3], mask.stride(), strict=False)
        ]
    pointers = scores.contiguous(), out, probabilities, mask
    _launch(False, pointers, shape, strides, float(scale), dropout_for(seed, dropout_p), is_causal)


def softmax_backward(
    grad_out: Tensor,
    probabilities: Tensor,
    seed: Tensor | None,
    grad_scores: Tensor | None,
    grad_mask: Tensor | None,
    scale: float,
    dropout_p: float,
) -> None:
    pointers = grad_out.contiguous(), grad_scores, grad_mask, probabilities.contiguous()
    shape = (1, 1, 1, *grad_out.shape)[-4:]
    _launch(True, pointers, shape, (0, 0, 0), float(scale), dropout_for(seed, dropout_p), False)


def _launch(backward: bool, pointers: Any, shape: Any, strides: Any, *options: Any) -> None:
    samples, heads, queries, cols = shape
    rows = samples * heads * queries
    aligned = all(size % 16 == 0 for size in (cols, *strides))
    tile = _UNALIGNED_TILE.value << 2 * aligned
    width = max(power_of_two(cols), _NARROWEST.value) if cols <= tile else 0  # 0: in pieces
    programs = ceil_div(rows, tile // width if width else 1) if cols else 0
    launch(
        _softmax,
        programs,
        pointers[0],
        *pointers,
        rows,
        cols,
        heads,
        queries,
        *strides,
        width,
        int(aligned),
        *options,
        backward,
        **_OPTIONS,
    )


@triton.jit
def _logits(
    scores: Pointer,
    mask: Pointer,
    row: Tile,
    col: Tile,
    sizes: Bundle,
    scale: Float,
    CAUSAL: tl.constexpr,
) -> Tile:
    rows, cols, heads, queries, sample_stride, head_stride, query_stride = sizes
    inside = (row < rows) & (col < cols)
    x = tl.load(scores + row * cols + col, inside, other=0.0).to(tl.float32) * scale
    narrow = row.to(rows.dtype)  # 64-bit division is slow, and needed only past 2^31 rows
    query, matrix = (narrow % queries).to(tl.int64), narrow // queries
    if mask is not None:
        sample, head = (matrix // heads).to(tl.int64), (matrix % heads).to(tl.int64)
        start = sample * sample_stride + head * head_stride + query * query_stride
        bias = tl.load(mask + start + col, inside, other=0)
        if bias.dtype == tl.uint8:
            x = tl.where(bias != 0, x, -float("inf"))
        else:
            x += bias.to(tl.float32)
    if CAUSAL:
        inside &= col <= query
    return tl.where(inside, x, -float("inf"))


@triton.jit
def shift_for(largest: Tile) -> Tile:
    """A fully masked row must give exp(-inf - 0), not exp(-inf + inf)."""
    return tl.where(largest == -float("inf"), 0.0, largest)


@triton.jit
def normalizer(total: Tile) -> Tile:
    """A fully masked row sums to zero, and gives zeros."""
    return tl.div_rn(tl.where(total == 0, 0.0, 1.0), tl.where(total == 0, 1.0, total))


@triton.jit
def _forward(
    scores: Pointer,
    out: Pointer,
    probabilities: Pointer,
    mask: Pointer,
    row: Tile,
    col: Tile,
    sizes: Bundle,
    scale: Float,
    dropout: Bundle,
    CAUSAL: tl.constexpr,
    STREAMS: tl.constexpr,
) -> None:
    rows, cols = sizes[0], sizes[1]
    if STREAMS:
        largest = tl.full((1, 1), -float("inf"), tl.float32)
        total = tl.zeros((1, 1), tl.float32)
        for start in range(0, cols, col.shape[1]):
            x = _logits(scores, mask, row, start + col, sizes, scale, CAUSAL)
            grown = tl.maximum(largest, tl.max(x, 1, keep_dims=True))
            shift = shift_for(grown)
            total = total * tl.exp(largest - shift) + tl.sum(tl.exp(x - shift), 1, keep_dims=True)
            largest = grown
        for start in range(0, cols, col.shape[1]):
            x = _logits(scores, mask, row, start + col, sizes, scale, CAUSAL)
            weights = tl.exp(x - shift_for(largest)) * normalizer(total)
            _store_weights(out, probabilities, weights, row, start + col, rows, cols, dropout)
    else:
        x = _logits(scores, mask, row, col, sizes, scale, CAUSAL)
        x = tl.exp(x - shift_for(tl.max(x, 1, keep_dims=True)))
        weights = x * normalizer(tl.sum(x, 1, keep_dims=True))
        _store_weights(out, probabilities, weights, row, col, rows, cols, dropout)


@triton.jit
def _store_weights(
    out: Pointer,
    probabilities: Pointer,
    weights: Tile,
    row: Tile,
    col: Tile,
    rows: Int,
    cols: Int,
    dropout: Bundle,
) -> None:
    at, inside = row * cols + col, (row < rows) & (col < cols)
    if probabilities is not None:
        tl.store(probabilities + at, weights, inside)
    if dropout is not None:
        weights *= keep_factor(dropout, row, col)
    tl.store(out + at, weights, inside)


@triton.jit
def _load_gradient(
    grad_out: Pointer, probabilities: Pointer, row: Tile, col: Tile, sizes: Bundle, dropout: Bundle
) -> tuple[Tile, Tile]:
    at, inside = row * sizes[1] + col, (row < sizes[0]) & (col < sizes[1])
    grad = tl.load(grad_out + at, inside, other=0.0).to(tl.float32)
    if dropout is not None:
        grad *= keep_factor(dropout, row, col)
    return grad, tl.load(probabilities + at, inside, other=0.0).to(tl.float32)


@triton.jit
def _store_gradient(
    grad_scores: Pointer,
    grad_mask: Pointer,
    grad: Tile,
    row: Tile,
    col: Tile,
    sizes: Bundle,
    scale: Float,
) -> None:
    at, inside = row * sizes[1] + col, (row < sizes[0]) & (col < sizes[1])
    if grad_scores is not None:
        tl.store(grad_scores + at, grad * scale, inside)
    if grad_mask is not None:
        tl.store(grad_mask + at, grad, inside)


@triton.jit
def _backward(
    grad_out: Pointer,
    grad_scores: Pointer,
    grad_mask: Pointer,
    probabilities: Pointer,
    row: Tile,
    col: Tile,
    sizes: Bundle,
    scale: Float,
    dropout: Bundle,
    STREAMS: tl.constexpr,
) -> None:
    if STREAMS:
        mean = tl.zeros((1, 1), tl.float32)
        for start in range(0, sizes[1], col.shape[1]):
            grad, weights = _load_gradient(
                grad_out, probabilities, row, start + col, sizes, dropout
            )
            mean += tl.sum(grad * weights, 1, keep_dims=True)
        for start in range(0, sizes[1], col.shape[1]):
            grad, weights = _load_gradient(
                grad_out, probabilities, row, start + col, sizes, dropout
            )
            _store_gradient(
                grad_scores, grad_mask, weights * (grad - mean), row, start + col, sizes, scale
            )
    else:
        grad, weights = _load_gradient(grad_out, probabilities, row, col, sizes, dropout)
        grad = weights * (grad - tl.sum(grad * weights, 1, keep_dims=True))
        _store_gradient(grad_scores, grad_mask, grad, row, col, sizes, scale)


@triton.jit
def _rows(
    source: Pointer,
    result: Pointer,
    extra: Pointer,
    operand: Pointer,
    sizes: Bundle,
    scale: Float,
    dropout: Bundle,
    CAUSAL: tl.constexpr,
    BACKWARD: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    col = tl.arange(0, WIDTH)[None, :]
    if BACKWARD:
        _backward(source, result, extra, operand, row, col, sizes, scale, dropout, STREAMS)
    else:
        _forward(source, result, extra, operand, row, col, sizes, scale, dropout, CAUSAL, STREAMS)


@triton.jit(
    do_not_specialize=[
        "rows",
        "cols",
        "heads",
        "queries",
        "sample_stride",
        "head_stride",
        "query_stride",
        "width",
        "aligned",
    ]
)
def _softmax(
    source: Pointer,
    result: Pointer,
    extra: Pointer,
    operand: Pointer,
    rows: Int,
    cols: Int,
    heads: Int,
    queries: Int,
    sample_stride: Int,
    head_stride: Int,
    query_stride: Int,
    width: Int,
    aligned: Int,
    scale: Float,
    dropout: Bundle,
    CAUSAL: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """The pointers are those of `_forward` or `_backward`."""
    for step in tl.static_range(2):
        # Rounding changes no aligned value, and shows the compiler that it can use wide loads.
        unit = 1 + 15 * step
        sizes = (
            rows,
            cols // unit * unit,
            heads,
            queries,
            sample_stride // unit * unit,
            head_stride // unit * unit,
            query_stride // unit * unit,
        )
        if aligned == step:
            if width == 0:
                _rows(
                    source,
                    result,
                    extra,
                    operand,
                    sizes,
                    scale,
                    dropout,
                    CAUSAL,
                    BACKWARD,
                    1,
                    _UNALIGNED_TILE << 2 * step,
                    True,
                )
            for doubling in tl.static_range(4 + 2 * step):
                if width == _NARROWEST << doubling:
                    _rows(
                        source,
                        result,
                        extra,
                        operand,
                        sizes,
                        scale,
                        dropout,
                        CAUSAL,
                        BACKWARD,
                        (_UNALIGNED_TILE << 2 * step) // (_NARROWEST << doubling),
                        _NARROWEST << doubling,
                        False,
                    )
