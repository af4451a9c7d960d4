"""Tile sizes by architecture, kernel, dtype and head size. Nothing is tuned in a user's process.

`python -m benchmarks.gpu adopt` rewrites tiles.json from measurements on a card.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.triton.launch import card

PATH = Path(__file__).with_name("tiles.json")
HEAD_SIZES = (64, 128, 256)

# architecture -> entry -> Tiles' fields. A product whose entry is null goes to cuBLAS, followed by
# one elementwise kernel.
TABLE: dict[str, dict[str, list[int] | None]] = json.loads(PATH.read_text())


class Tiles(NamedTuple):
    rows: int  # queries, or tokens
    cols: int  # keys, or outputs
    warps: int
    stages: int
    depth: int = 0  # of a product


def entry_name(kernel: str, dtype: torch.dtype, head_size: int | None = None) -> str:
    name = f"{kernel} {'float32' if dtype == torch.float32 else 'half'}"
    if head_size is None:
        return name
    return f"{name} {next(size for size in HEAD_SIZES if head_size <= size)}"


def tiles_for(kernel: str, like: Tensor, head_size: int | None = None) -> Tiles | None:
    entry = TABLE[card(like.device).architecture][entry_name(kernel, like.dtype, head_size)]
    return None if entry is None else Tiles(*entry)
