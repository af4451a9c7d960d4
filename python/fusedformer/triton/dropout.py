"""The mask of fusedformer/reference/dropout.py."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.triton.launch import Bundle, Tile


class Dropout(NamedTuple):
    seed: Tensor
    threshold: float  # an integer below 2^24, as a float so that Triton does not specialise on it
    scale: float


def dropout_for(seed: Tensor | None, p: float) -> Dropout | None:
    return (
        None
        if seed is None
        else Dropout(seed, float(int(p * (1 << 24))), 1 / (1 - p) if p < 1 else 0.0)
    )


@triton.jit
def _odd_hash(x: Tile) -> Tile:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15) | 1


@triton.jit
def keep_factor(dropout: Bundle, rows: Tile, cols: Tile) -> Tile:
    """0 or 1 / (1 - p), for int64 row numbers and columns that broadcast against each other."""
    seed = tl.load(dropout.seed)
    of_rows = _odd_hash((rows ^ seed).to(tl.uint32) + (rows >> 32).to(tl.uint32) * 0x7FEB352D)
    random = of_rows * _odd_hash(cols.to(tl.uint32) ^ (~(seed >> 32)).to(tl.uint32))
    return tl.where((random >> 8) < tl.cast(dropout.threshold, tl.uint32), 0.0, dropout.scale)
