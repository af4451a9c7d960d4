"""Matrix products with something to fuse. A bare product, with or without bias, is cuBLAS's."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.backends import torch_products
from fusedformer.reference.activation import NAMES
from fusedformer.triton import activation as elementwise
from fusedformer.triton.activation import finish, finish_backward
from fusedformer.triton.column_sums import column_sums
from fusedformer.triton.dropout import dropout_for
from fusedformer.triton.launch import (
    Bundle,
    Constants,
    Int,
    Pointer,
    Tile,
    ceil_div,
    dense,
    dot_precision,
    launch,
)
from fusedformer.triton.tiles import Tiles, tiles_for

# Programs sweep the outputs for this many tiles of rows at a time, which then stay in L2.
_GROUP = tl.constexpr(8)

products_backward = torch_products.products_backward


class Product(NamedTuple):
    inputs: int
    rows: int  # of a tile
    cols: int
    depth: int
    activation: str | None
    precision: str


def _run(kernel: Any, x: Tensor, col_tiles: int, tiles: Tiles, activation: int, *args: Any) -> None:
    rows = x.shape[:-1].numel()
    product = Product(
        x.shape[-1], tiles.rows, tiles.cols, tiles.depth, NAMES[activation], dot_precision(x.dtype)
    )
    launch(
        kernel,
        ceil_div(rows, tiles.rows) * col_tiles,
        x,
        x.contiguous(),
        rows,
        *args,
        Constants(product),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )


def _strided(weight: Any) -> Any:
    return None if weight is None else (weight, *weight.stride())


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, pre: Tensor | None, activation: int
) -> None:
    tiles = tiles_for("linear", x) if activation else None
    if tiles is None:
        torch_products.linear(elementwise, x, weight, bias, out, pre, activation)
        return
    cols = len(weight)
    _run(
        _linear,
        x,
        ceil_div(cols, tiles.cols),
        tiles,
        activation,
        cols,
        _strided(weight),
        dense(bias),
        None,
        None,
        out,
        pre,
        None,
    )


def qkv(x: Tensor, *tensors: Any) -> None:
    weights, biases, outputs = tensors[0:6:2], tensors[1:6:2], tensors[6:]
    tiles = tiles_for("linear", x)
    if (
        tiles is None
        or len({bias is None for bias in biases}) > 1
        or not all(w.is_contiguous() for w in weights)
    ):
        torch_products.qkv(x, *tensors)
        return
    sizes = tuple(map(len, weights))
    col_tiles = sum(ceil_div(size, tiles.cols) for size in sizes)
    _run(
        _qkv,
        x,
        col_tiles,
        tiles,
        0,
        sizes,
        weights,
        None if biases[0] is None else tuple(map(dense, biases)),
        outputs,
    )


def feed_forward(x: Tensor, *rest: Any) -> None:
    w1, b1, w2, b2, up, seed, out, pre, gate, activation, dropout_p = rest
    tiles = tiles_for("linear" if up is None else "gated", x)
    if tiles is None:
        torch_products.feed_forward(elementwise, x, *rest)
        return
    cols = len(w1)
    hidden = x.new_empty((x.shape[:-1].numel(), cols))
    _run(
        _linear,
        x,
        ceil_div(cols, tiles.cols),
        tiles,
        activation,
        cols,
        _strided(w1),
        dense(b1),
        _strided(up),
        dropout_for(seed, dropout_p),
        hidden,
        pre,
        gate,
    )
    torch_products.product(hidden, w2, b2, out)


def hidden_backward(grad_out: Tensor, *rest: Any) -> None:
    tiles = tiles_for("hidden_backward", grad_out)
    if tiles is None:
        torch_products.hidden_backward(
            torch_products.add_product, elementwise.activation_backward, grad_out, *rest
        )
        return
    w2, pre, gate, seed, grad_pre, grad_gate, grad_bias, hidden, activation, dropout_p = rest
    rows, cols = pre.shape
    partials = elementwise.bias_partials(grad_bias, ceil_div(rows, tiles.rows))
    _run(
        _hidden_backward,
        grad_out,
        ceil_div(cols, tiles.cols),
        tiles,
        activation,
        cols,
        _strided(w2.t()),
        pre.contiguous(),
        dense(gate),
        dropout_for(seed, dropout_p),
        grad_pre,
        grad_gate,
        partials,
        hidden,
    )
    if partials is not None:
        column_sums(partials, grad_bias)


@triton.jit
def _place(rows: Int, P: tl.constexpr) -> tuple[Int, Int]:
    """This program's tile of rows and of outputs."""
    down = tl.cdiv(rows, P.rows).to(tl.int32)
    per_group = _GROUP * (tl.num_programs(0) // down)
    first, within = tl.program_id(0) // per_group * _GROUP, tl.program_id(0) % per_group
    height = tl.minimum(down - first, _GROUP)
    return (first + within % height).to(tl.int64), (within // height).to(tl.int64)


@triton.jit
def _indices(row_tile: Int, col_tile: Int, P: tl.constexpr) -> tuple[Tile, Tile]:
    return (row_tile * P.rows + tl.arange(0, P.rows))[:, None], (
        col_tile * P.cols + tl.arange(0, P.cols)
    )[None, :]


@triton.jit
def _times(
    x: Tile, weight: Bundle, k: Tile, col: Tile, cols: Int, total: Tile, P: tl.constexpr
) -> Tile:
    pointer, output_stride, input_stride = weight
    inside = col < cols
    if P.inputs % P.depth != 0:
        inside = inside & (k < P.inputs)
    tile = tl.load(pointer + col * output_stride + k * input_stride, inside, other=0.0)
    return tl.dot(x, tile, total, input_precision=P.precision)


@triton.jit
def _multiply(
    x: Pointer,
    weight: Bundle,
    bias: Pointer,
    up: Bundle,
    row: Tile,
    col: Tile,
    rows: Int,
    cols: Int,
    P: tl.constexpr,
) -> tuple[Tile, Tile]:
    """A tile of `x weight^T + bias`, and of `x up^T`. Each tile of x is loaded once for both."""
    total = tl.zeros((P.rows, P.cols), tl.float32)
    gate = tl.zeros((P.rows, P.cols), tl.float32)
    for start in range(0, P.inputs, P.depth):
        k = start + tl.arange(0, P.depth).to(tl.int64)
        inside = row < rows
        if P.inputs % P.depth != 0:
            inside = inside & (k[None, :] < P.inputs)
        tile = tl.load(x + row * P.inputs + k[None, :], inside, other=0.0)
        total = _times(tile, weight, k[:, None], col, cols, total, P)
        if up is not None:
            gate = _times(tile, up, k[:, None], col, cols, gate, P)
    if bias is not None:
        total += tl.load(bias + col, col < cols, other=0.0).to(tl.float32)
    return total, gate


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: Pointer,
    rows: Int,
    cols: Int,
    weight: Bundle,
    bias: Pointer,
    up: Bundle,
    dropout: Bundle,
    out: Pointer,
    pre: Pointer,
    gate: Pointer,
    P: tl.constexpr,
) -> None:
    row_tile, col_tile = _place(rows, P)
    row, col = _indices(row_tile, col_tile, P)
    total, gate_values = _multiply(x, weight, bias, up, row, col, rows, cols, P)
    at, inside = row * cols + col, (row < rows) & (col < cols)
    if pre is not None:
        tl.store(pre + at, total, inside)
    if gate is not None:
        tl.store(gate + at, gate_values, inside)
    tl.store(
        out + at,
        finish(total, None if up is None else gate_values, dropout, row, col, P.activation),
        inside,
    )


@triton.jit
def _pick(choices: Bundle, index: Int) -> Pointer:
    return tl.where(index == 0, choices[0], tl.where(index == 1, choices[1], choices[2]))


@triton.jit(do_not_specialize=["rows"])
def _qkv(
    x: Pointer,
    rows: Int,
    sizes: Bundle,
    weights: Bundle,
    biases: Bundle,
    outputs: Bundle,
    P: tl.constexpr,
) -> None:
    row_tile, col_tile = _place(rows, P)
    key_start = tl.cdiv(sizes[0], P.cols)
    value_start = key_start + tl.cdiv(sizes[1], P.cols)
    index = (col_tile >= key_start).to(tl.int32) + (col_tile >= value_start).to(tl.int32)
    row, col = _indices(row_tile, col_tile - _pick((0, key_start, value_start), index), P)
    cols, bias = _pick(sizes, index), None if biases is None else _pick(biases, index)
    total, _ = _multiply(
        x, (_pick(weights, index), P.inputs, 1), bias, None, row, col, rows, cols, P
    )
    tl.store(_pick(outputs, index) + row * cols + col, total, (row < rows) & (col < cols))


@triton.jit(do_not_specialize=["rows"])
def _hidden_backward(
    grad_out: Pointer,
    rows: Int,
    cols: Int,
    weight: Bundle,
    pre: Pointer,
    gate: Pointer,
    dropout: Bundle,
    grad_pre: Pointer,
    grad_gate: Pointer,
    partials: Pointer,
    hidden: Pointer,
    P: tl.constexpr,
) -> None:
    row_tile, col_tile = _place(rows, P)
    row, col = _indices(row_tile, col_tile, P)
    grad, _ = _multiply(grad_out, weight, None, None, row, col, rows, cols, P)
    finish_backward(
        grad,
        pre,
        gate,
        dropout,
        grad_pre,
        grad_gate,
        partials,
        hidden,
        row_tile,
        row,
        col,
        rows,
        cols,
        P.activation,
    )
