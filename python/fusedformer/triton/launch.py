"""Starting a kernel, and what launchers need to know about the card.

Triton compiles a kernel anew for each integer argument that is 1 or a multiple of 16. Sizes that
follow the batch or the length are therefore listed in `do_not_specialize`.
"""

from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
import triton.language as tl
from torch import Tensor

# Inside a kernel all of these are Triton values. An optional one may be None.
Pointer: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor
Bundle: TypeAlias = tl.tuple


class Card(NamedTuple):
    architecture: str  # a section of tiles.json
    multiprocessors: int


@cache
def card(device: torch.device) -> Card:
    if device.type == "cpu":  # under Triton's interpreter
        return Card("sm_90", 2)
    properties = torch.cuda.get_device_properties(device)
    # Cards without an entry of their own have sm_89's shared memory, the smallest.
    known = {(8, 0): "sm_80", (9, 0): "sm_90", (10, 0): "sm_100", (10, 3): "sm_100"}
    return Card(
        known.get((properties.major, properties.minor), "sm_89"), properties.multi_processor_count
    )


def launch(kernel: Any, programs: int, like: Tensor, *args: Any, **options: Any) -> None:
    """On the current stream of `like`'s device. Grids are flat: a second axis ends at 65,535."""
    if programs == 0:
        return
    options.setdefault("enable_fp_fusion", True)  # Triton warns that its default will change
    if like.is_cuda and like.get_device() != torch.cuda.current_device():
        with torch.cuda.device(like.device):
            kernel[(programs,)](*args, **options)
    else:
        kernel[(programs,)](*args, **options)


@cache
class Constants:
    """A NamedTuple's fields as one `tl.constexpr` argument. There is one instance for each value,
    so Triton finds its kernel by identity."""

    def __init__(self, fields: Any) -> None:
        self._fields = fields
        for name, value in fields._asdict().items():
            # Not every Triton takes a bare int or str into a shape or a call.
            setattr(self, name, tl.constexpr(value) if type(value) in (int, str) else value)

    def __repr__(self) -> str:
        return repr(self._fields)  # part of the key in Triton's cache on disk


def dot_precision(dtype: torch.dtype) -> str:
    """`tl.dot` would round float32 to TF32 by default. Only torch's own setting may allow that."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def dense(x: Any) -> Any:
    """`x`, which may be None, contiguous."""
    return x if x is None else x.contiguous()
