"""Dropout, residual and LayerNorm or RMSNorm.

A program holds whole rows in registers, so memory is read once. A row too wide for that has its
statistics found by a kernel of their own, and is then cut into pieces.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.triton.column_sums import column_sums
from fusedformer.triton.dropout import dropout_for, keep_factor
from fusedformer.triton.launch import (
    Bundle,
    Constants,
    Float,
    Int,
    Pointer,
    Tile,
    card,
    ceil_div,
    dense,
    launch,
    power_of_two,
)

_WIDEST_IN_REGISTERS = 8192


class Shape(NamedTuple):
    width: int
    rows: int  # of a tile
    cols: int
    pieces: int  # of a row
    warps: int
    centered: bool


@cache
def _shape(width: int, centered: bool) -> Shape:
    cols = power_of_two(width) if width <= _WIDEST_IN_REGISTERS else 4096
    rows = max(1, 2048 // cols)
    # 16 elements a thread: two 16-byte loads of each half-precision tensor in flight.
    return Shape(width, rows, cols, ceil_div(width, cols), rows * cols // 512, centered)


def _run(kernel: Any, programs: int, like: Tensor, shape: Shape, *args: Any) -> None:
    # Without fused multiply-adds, terms that are equal cancel exactly.
    launch(
        kernel,
        programs,
        like,
        *args,
        Constants(shape),
        num_warps=shape.warps,
        enable_fp_fusion=False,
    )


def add_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    total: Tensor | None,
    eps: float,
    centered: bool,
    dropout_p: float,
) -> None:
    if x.numel() == 0:
        return
    shape, rows = _shape(x.shape[-1], centered), x.numel() // x.shape[-1]
    inputs = x.contiguous(), dense(residual), dropout_for(seed, dropout_p)
    stats = None
    if shape.pieces > 1:
        stats = x.new_empty((rows, 8), dtype=torch.float32)
        _run(_wide_statistics, rows, x, shape, *inputs, total, None, None, stats, rows, float(eps))
    programs = ceil_div(rows, shape.rows) * shape.pieces
    _run(
        _forward,
        programs,
        x,
        shape,
        *inputs,
        dense(weight),
        dense(bias),
        out,
        total,
        stats,
        rows,
        float(eps),
    )


def add_norm_backward(
    grad_out: Tensor,
    grad_sum: Tensor | None,
    total: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    grad_x: Tensor | None,
    grad_residual: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    eps: float,
    centered: bool,
    dropout_p: float,
) -> None:
    width = total.shape[-1]
    if width == 0:
        return
    shape, rows = _shape(width, centered), total.numel() // width
    total, grad_out, weight = total.contiguous(), grad_out.contiguous(), dense(weight)
    stats = partials = None
    if shape.pieces > 1:
        stats = total.new_empty((rows, 8), dtype=torch.float32)
        _run(
            _wide_statistics,
            rows,
            total,
            shape,
            total,
            None,
            None,
            None,
            grad_out,
            weight,
            stats,
            rows,
            float(eps),
        )
    groups = min(ceil_div(rows, shape.rows), 4 * card(total.device).multiprocessors)
    if grad_weight is not None or grad_bias is not None:
        partials = total.new_empty((2, groups, width), dtype=torch.float32)
    _run(
        _backward,
        groups * shape.pieces,
        total,
        shape,
        grad_out,
        dense(grad_sum),
        total,
        weight,
        dropout_for(seed, dropout_p),
        grad_x,
        grad_residual,
        partials,
        stats,
        rows,
        float(eps),
    )
    if partials is not None:
        column_sums(partials, grad_weight, grad_bias)


@triton.jit
def _load(tensor: Pointer, row: Tile, col: Tile, rows: Int, S: tl.constexpr) -> Tile:
    return tl.load(tensor + row * S.width + col, (row < rows) & (col < S.width), other=0.0).to(
        tl.float32
    )


@triton.jit
def _store(tensor: Pointer, values: Tile, row: Tile, col: Tile, rows: Int, S: tl.constexpr) -> None:
    tl.store(tensor + row * S.width + col, values, (row < rows) & (col < S.width))


@triton.jit
def _times_weight(x: Tile, weight: Pointer, col: Tile, S: tl.constexpr) -> Tile:
    if weight is not None:
        x *= tl.load(weight + col, col < S.width, other=0.0).to(tl.float32)
    return x


@triton.jit
def _sum(
    x: Pointer,
    residual: Pointer,
    dropout: Bundle,
    total: Pointer,
    row: Tile,
    col: Tile,
    rows: Int,
    S: tl.constexpr,
) -> Tile:
    values = _load(x, row, col, rows, S)
    if dropout is not None:
        values *= keep_factor(dropout, row, col)
    if residual is not None:
        values += _load(residual, row, col, rows, S)
    if total is not None:  # as it will be rounded: that is what the caller and backward see
        values = values.to(total.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _share_of_mean(x: Tile, col: Tile, S: tl.constexpr) -> Tile:
    total = tl.sum(tl.where(col < S.width, x, 0.0), 1, keep_dims=True)
    return tl.div_rn(total, tl.full(total.shape, S.width, tl.float32))


@triton.jit
def _inverse_root(x: Tile) -> Tile:
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), tl.sqrt_rn(x))


@triton.jit
def _normalize(
    x: Tile, stats: Pointer, row: Tile, col: Tile, rows: Int, eps: Float, S: tl.constexpr
) -> tuple[Tile, Tile]:
    """The normalised values, zero outside the tensor, and each row's 1 / sqrt(variance + eps)."""
    if stats is not None:
        x = (x - tl.load(stats + row * 8)) - tl.load(stats + row * 8 + 1)
        factor = tl.load(stats + row * 8 + 2)
    else:
        if S.centered:
            # The second mean is the first's error, so a constant row becomes exactly zero.
            x -= _share_of_mean(x, col, S)
            x -= _share_of_mean(x, col, S)
        factor = _inverse_root(_share_of_mean(x * x, col, S) + eps)
    return tl.where((row < rows) & (col < S.width), x * factor, 0.0), factor


@triton.jit(do_not_specialize=["rows"])
def _wide_statistics(
    x: Pointer,
    residual: Pointer,
    dropout: Bundle,
    total: Pointer,
    grad_out: Pointer,
    weight: Pointer,
    stats: Pointer,
    rows: Int,
    eps: Float,
    S: tl.constexpr,
) -> None:
    """One row's origin, mean and factor, and with `grad_out` the two means of backward."""
    row = tl.program_id(0).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    lane = tl.arange(0, S.cols)[None, :].to(tl.int64)
    zero = tl.zeros((1, 1), tl.float32)
    origin, mean, variance, grad_mean, grad_along = zero, zero, zero, zero, zero
    if S.centered:
        first = tl.zeros((1, 1), tl.int64)
        a = _sum(x, residual, dropout, total, row, first, rows, S)
        b = _sum(x, residual, dropout, total, row, first + (S.width - 1), rows, S)
        origin = tl.minimum(
            tl.maximum(a, b), tl.maximum(tl.minimum(a, b), 0.0)
        )  # as the reference's
        for start in range(0, S.width, S.cols):
            values = _sum(x, residual, dropout, total, row, start + lane, rows, S)
            mean += _share_of_mean(values - origin, start + lane, S)
    for start in range(0, S.width, S.cols):
        col = start + lane
        deviation = (_sum(x, residual, dropout, total, row, col, rows, S) - origin) - mean
        variance += _share_of_mean(deviation * deviation, col, S)
        if grad_out is not None:
            grad = _times_weight(_load(grad_out, row, col, rows, S), weight, col, S)
            grad_mean += _share_of_mean(grad, col, S)
            grad_along += _share_of_mean(grad * deviation, col, S)
    factor = _inverse_root(variance + eps)
    found = (origin, mean, factor, grad_mean, grad_along * factor)
    for index in tl.static_range(5):
        tl.store(stats + row * 8 + index, found[index])


@triton.jit(do_not_specialize=["rows"])
def _forward(
    x: Pointer,
    residual: Pointer,
    dropout: Bundle,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    total: Pointer,
    stats: Pointer,
    rows: Int,
    eps: Float,
    S: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row = (program // S.pieces * S.rows + tl.arange(0, S.rows))[:, None]
    col = (program % S.pieces * S.cols + tl.arange(0, S.cols))[None, :]
    values = _sum(x, residual, dropout, total, row, col, rows, S)
    if total is not None:
        _store(total, values, row, col, rows, S)
    values = _times_weight(_normalize(values, stats, row, col, rows, eps, S)[0], weight, col, S)
    if bias is not None:
        values += tl.load(bias + col, col < S.width, other=0.0).to(tl.float32)
    _store(out, values, row, col, rows, S)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    grad_out: Pointer,
    grad_sum: Pointer,
    total: Pointer,
    weight: Pointer,
    dropout: Bundle,
    grad_x: Pointer,
    grad_residual: Pointer,
    partials: Pointer,
    stats: Pointer,
    rows: Int,
    eps: Float,
    S: tl.constexpr,
) -> None:
    """Each group of programs takes every `groups`-th tile, and leaves one row of partial sums."""
    program, groups = tl.program_id(0).to(tl.int64), (tl.num_programs(0) // S.pieces).to(tl.int64)
    group = program // S.pieces
    col = (program % S.pieces * S.cols + tl.arange(0, S.cols))[None, :]
    grad_weight = tl.zeros((S.rows, S.cols), tl.float32)
    grad_bias = tl.zeros((S.rows, S.cols), tl.float32)
    for first in range(group * S.rows, rows, groups * S.rows):
        row = (first + tl.arange(0, S.rows).to(tl.int64))[:, None]
        normed, factor = _normalize(_load(total, row, col, rows, S), stats, row, col, rows, eps, S)
        grad = _load(grad_out, row, col, rows, S)
        grad_weight += grad * normed
        grad_bias += grad
        grad = _times_weight(grad, weight, col, S)
        if stats is not None:
            mean, along = tl.load(stats + row * 8 + 3), tl.load(stats + row * 8 + 4)
        else:
            mean, along = _share_of_mean(grad, col, S), _share_of_mean(grad * normed, col, S)
        if S.centered:
            grad -= mean
        grad = (grad - normed * along) * factor
        if grad_sum is not None:
            grad += _load(grad_sum, row, col, rows, S)
        if grad_residual is not None:
            _store(grad_residual, grad, row, col, rows, S)
        if grad_x is not None:
            if dropout is not None:
                grad *= keep_factor(dropout, row, col)
            _store(grad_x, grad, row, col, rows, S)
    if partials is not None:
        at = partials + group * S.width + col
        tl.store(at, tl.sum(grad_weight, 0, keep_dims=True), col < S.width)
        tl.store(at + groups * S.width, tl.sum(grad_bias, 0, keep_dims=True), col < S.width)
