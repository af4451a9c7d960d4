"""The second stage of a sum over rows. Partial sums are added in order, so without atomics."""

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.triton.launch import Int, Pointer, ceil_div, launch

_ROWS, _COLS = 64, 32


def column_sums(partials: Tensor, first: Tensor | None, second: Tensor | None = None) -> None:
    """Sums the rows of `partials[0]` into `first`, and those of `partials[1]` into `second`."""
    _, rows, cols = partials.shape
    launch(
        _column_sums,
        ceil_div(cols, _COLS),
        partials,
        partials,
        first,
        second,
        rows,
        cols,
        _ROWS,
        _COLS,
    )


@triton.jit
def _sum_into(
    out: Pointer, partials: Pointer, rows: Int, cols: Int, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    col = tl.program_id(0).to(tl.int64) * COLS + tl.arange(0, COLS)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, rows, ROWS):
        row = (start + tl.arange(0, ROWS))[:, None].to(tl.int64)
        total += tl.load(partials + row * cols + col, (row < rows) & (col < cols), other=0.0)
    tl.store(out + col, tl.sum(total, 0), col < cols)


@triton.jit(do_not_specialize=["rows"])
def _column_sums(
    partials: Pointer,
    first: Pointer,
    second: Pointer,
    rows: Int,
    cols: Int,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    if first is not None:
        _sum_into(first, partials, rows, cols, ROWS, COLS)
    if second is not None:
        _sum_into(second, partials + rows.to(tl.int64) * cols, rows, cols, ROWS, COLS)
