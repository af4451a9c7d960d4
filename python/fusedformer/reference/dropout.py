"""Counter-based dropout: whether (row, column) is kept is a hash of the seed and those two numbers.

The arithmetic is on 32-bit words. Every multiplier is below 2^31, so int64 never overflows.
"""

import math

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    # The shifts and multipliers are a low-bias pair found by Chris Wellons's hash prospector.
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


def kept(seed: Tensor, rows: Tensor, cols: int, p: float) -> Tensor:
    """A bool mask of shape (*rows.shape, cols), for the rows with these numbers."""
    rows = rows.unsqueeze(-1)
    first_key = _mix((_mix((rows ^ seed) & _WORD) + (rows >> 32)) & _WORD)
    second_key = _mix(first_key ^ ((seed >> 32) & _WORD))
    columns = torch.arange(cols, device=rows.device) & _WORD
    random = _mix(((columns ^ first_key) * 0x7FEB352D + second_key) & _WORD)
    return (random >> 8) >= int(p * (1 << 24))


def dropout(x: Tensor, seed: Tensor | None, p: float, rows: Tensor | None = None) -> Tensor:
    """Rows are numbered in order through the leading dimensions, unless `rows` numbers them."""
    if seed is None:
        return x
    if rows is None:
        rows = torch.arange(math.prod(x.shape[:-1]), device=x.device).view(x.shape[:-1])
    return x * kept(seed, rows, x.shape[-1], p) * (1 / (1 - p) if p < 1 else 0.0)
