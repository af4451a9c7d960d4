"""Counter-based dropout: whether (row, column) is kept is a hash of the seed and those two numbers.

Each row and each column has an odd hash, and their product's top bits are the element's random
number. That is multiply-shift hashing, which leaves one multiplication for each element of a tile.
"""

import math

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def _odd_hash(x: Tensor) -> Tensor:
    # The shifts and multipliers are a low-bias pair found by Chris Wellons's hash prospector.
    x = x & _WORD
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15) | 1


def kept(seed: Tensor, rows: Tensor, cols: int, p: float) -> Tensor:
    """A bool mask of shape (*rows.shape, cols), for the rows with these numbers."""
    of_rows = _odd_hash(((rows ^ seed) & _WORD) + (rows >> 32) * 0x7FEB352D)
    of_cols = _odd_hash(torch.arange(cols, device=rows.device) ^ ~(seed >> 32))
    # With one factor signed, int64 does not overflow.
    random = (of_rows - (of_rows >> 31 << 32)).unsqueeze(-1) * of_cols & _WORD
    return (random >> 8) >= int(p * (1 << 24))


def dropout(x: Tensor, seed: Tensor | None, p: float, rows: Tensor | None = None) -> Tensor:
    """Rows are numbered in order through the leading dimensions, unless `rows` numbers them."""
    if seed is None:
        return x
    if rows is None:
        rows = torch.arange(math.prod(x.shape[:-1]), device=x.device).view(x.shape[:-1])
    return x * kept(seed, rows, x.shape[-1], p) * (1 / (1 - p) if p < 1 else 0.0)
