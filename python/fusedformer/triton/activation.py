"""What follows a product, and its derivative: as epilogues, and as kernels to run after cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.reference.activation import NAMES
from fusedformer.triton.column_sums import column_sums
from fusedformer.triton.dropout import dropout_for, keep_factor
from fusedformer.triton.launch import Bundle, Int, Pointer, Tile, ceil_div, dense, launch

_ROWS, _COLS = 32, 128


def activation_forward(
    x: Tensor,
    gate: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    activation: int,
    dropout_p: float,
) -> None:
    rows, cols = x.shape[:-1].numel(), x.shape[-1]
    launch(
        _forward,
        ceil_div(rows, _ROWS) * ceil_div(cols, _COLS),
        x,
        x.contiguous(),
        dense(gate),
        dropout_for(seed, dropout_p),
        out,
        rows,
        cols,
        NAMES[activation],
        _ROWS,
        _COLS,
        num_warps=8,
    )


def activation_backward(
    grad_out: Tensor,
    pre: Tensor,
    gate: Tensor | None,
    seed: Tensor | None,
    grad_pre: Tensor,
    grad_gate: Tensor | None,
    grad_bias: Tensor | None,
    out: Tensor | None,
    activation: int,
    dropout_p: float,
) -> None:
    rows, cols = grad_out.shape
    partials = bias_partials(grad_bias, ceil_div(rows, _ROWS))
    launch(
        _backward,
        ceil_div(rows, _ROWS) * ceil_div(cols, _COLS),
        pre,
        grad_out.contiguous(),
        pre.contiguous(),
        dense(gate),
        dropout_for(seed, dropout_p),
        grad_pre,
        grad_gate,
        partials,
        out,
        rows,
        cols,
        NAMES[activation],
        _ROWS,
        _COLS,
        num_warps=8,
    )
    if partials is not None:
        column_sums(partials, grad_bias)


def bias_partials(grad_bias: Tensor | None, row_tiles: int) -> Tensor | None:
    return (
        None
        if grad_bias is None
        else grad_bias.new_empty((1, row_tiles, len(grad_bias)), dtype=torch.float32)
    )


@triton.jit
def _sigmoid(x: Tile) -> tuple[Tile, Tile]:
    e = tl.exp(-tl.abs(x))
    above_half = 1 / (1 + e)
    return tl.where(x < 0, e * above_half, above_half), e * above_half * above_half


@triton.jit
def _activate(x: Tile, ACTIVATION: tl.constexpr) -> tuple[Tile, Tile]:
    """The value and the slope. The compiler drops the one that is not used."""
    if ACTIVATION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * cdf, cdf + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":
        # 0.5 (1 + tanh u) is sigmoid(2u), which does not cancel for negative x.
        s, s_slope = _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        s_slope *= x
        value, slope = (
            x * s,
            s + 1.5957691216057308 * s_slope + 0.21406444881780073 * s_slope * x * x,
        )
    elif ACTIVATION == "relu":
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "silu":
        s, s_slope = _sigmoid(x)
        value, slope = x * s, s + x * s_slope
    elif ACTIVATION == "quick_gelu":
        s, s_slope = _sigmoid(1.702 * x)
        value, slope = x * s, s + 1.702 * (x * s_slope)
    elif ACTIVATION == "tanh":
        # Near zero 2 sigmoid(2x) - 1 cancels, and Lambert's continued fraction is exact to float32.
        s, s_slope = _sigmoid(2 * x)
        square = x * x
        small = x - x * square * (315 + 14 * square) / (945 + square * (420 + 15 * square))
        value, slope = tl.where(tl.abs(x) < 0.5, small, 2 * s - 1), 4 * s_slope
    elif ACTIVATION == "sigmoid":
        value, slope = _sigmoid(x)
    else:
        value, slope = x, tl.full(x.shape, 1.0, tl.float32)
    return value, slope


@triton.jit
def finish(
    x: Tile, gate: Tile, dropout: Bundle, row: Tile, col: Tile, ACTIVATION: tl.constexpr
) -> Tile:
    x = _activate(x, ACTIVATION)[0]
    if gate is not None:
        x *= gate
    if dropout is not None:
        x *= keep_factor(dropout, row, col)
    return x


@triton.jit
def finish_backward(
    grad: Tile,
    pre: Pointer,
    gate: Pointer,
    dropout: Bundle,
    grad_pre: Pointer,
    grad_gate: Pointer,
    partials: Pointer,
    out: Pointer,
    row_tile: Int,
    row: Tile,
    col: Tile,
    rows: Int,
    cols: Int,
    ACTIVATION: tl.constexpr,
) -> None:
    """Stores `finish`'s gradients and its result, and this tile's share of the bias gradient."""
    at, inside = row * cols + col, (row < rows) & (col < cols)
    value, slope = _activate(tl.load(pre + at, inside, other=0.0).to(tl.float32), ACTIVATION)
    if dropout is not None:
        keep = keep_factor(dropout, row, col)
        value, slope = value * keep, slope * keep
    if gate is not None:
        if grad_gate is not None:
            tl.store(grad_gate + at, grad * value, inside)
        gate_values = tl.load(gate + at, inside, other=0.0).to(tl.float32)
        value, slope = value * gate_values, slope * gate_values
    if out is not None:
        tl.store(out + at, value, inside)
    grad *= slope
    tl.store(grad_pre + at, grad, inside)
    if partials is not None:
        share = tl.sum(tl.where(row < rows, grad, 0.0), 0, keep_dims=True)
        tl.store(partials + row_tile * cols + col, share, col < cols)


@triton.jit
def _place(cols: Int, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple[Int, Tile, Tile]:
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(cols, COLS)
    row = (program // across * ROWS + tl.arange(0, ROWS))[:, None]
    return program // across, row, (program % across * COLS + tl.arange(0, COLS))[None, :]


@triton.jit(do_not_specialize=["rows"])
def _forward(
    x: Pointer,
    gate: Pointer,
    dropout: Bundle,
    out: Pointer,
    rows: Int,
    cols: Int,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    _, row, col = _place(cols, ROWS, COLS)
    at, inside = row * cols + col, (row < rows) & (col < cols)
    values = tl.load(x + at, inside, other=0.0).to(tl.float32)
    gate_values = None if gate is None else tl.load(gate + at, inside, other=0.0).to(tl.float32)
    tl.store(out + at, finish(values, gate_values, dropout, row, col, ACTIVATION), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    grad_out: Pointer,
    pre: Pointer,
    gate: Pointer,
    dropout: Bundle,
    grad_pre: Pointer,
    grad_gate: Pointer,
    partials: Pointer,
    out: Pointer,
    rows: Int,
    cols: Int,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    row_tile, row, col = _place(cols, ROWS, COLS)
    grad = tl.load(grad_out + row * cols + col, (row < rows) & (col < cols), other=0.0).to(
        tl.float32
    )
    finish_backward(
        grad,
        pre,
        gate,
        dropout,
        grad_pre,
        grad_gate,
        partials,
        out,
        row_tile,
        row,
        col,
        rows,
        cols,
        ACTIVATION,
    )
