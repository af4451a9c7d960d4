"""Small inputs with a caller's widths, on which a GPU kernel is tried before it is trusted.

A sample is a description in Python constants, so that `torch.compile` can take the verdict as one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# More than Hopper's products need, and no multiple of any tile.
ROWS = 70


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool = False
    is_transposed: bool = False
    values: tuple[int, ...] | None = None  # random if None


class Sample(NamedTuple):
    operands: tuple[Operand | None, ...]
    options: tuple[Any, ...]


def static(size: int) -> int:
    """A size, or a usual one where it is symbolic and must stay so."""
    if not torch.compiler.is_compiling() and type(size) is int:
        return max(size, 1)
    is_static = torch.fx.experimental.symbolic_shapes.has_static_value(size)
    return max(int(size), 1) if is_static else 64


def narrowed(size: int, most: int = 256) -> int:
    """Triton compiles a kernel again only if a size's remainder by 16 becomes or stops being 0."""
    size = static(size)
    return size if size <= most else most + size % 16


def like(x: Tensor | None, *shape: int) -> Operand | None:
    if x is None:
        return None
    is_transposed = len(shape) == 2 and x.dim() == 2 and _by_columns(x)
    return Operand(shape, x.dtype, x.requires_grad, is_transposed)


def _by_columns(x: Tensor) -> bool:
    return static(x.stride(0)) == 1 and static(x.stride(1)) > 1


def offsets(given: Tensor, longest: int) -> Operand:
    """Two sequences, the second shorter."""
    return Operand((3,), given.dtype, values=(0, longest, longest + (longest + 1) // 2))


def dropout(given: float) -> float:
    """A literal, because `torch.compile` makes any other float symbolic."""
    return 0.25 if given > 0 else 0.0


def window(given: Any) -> tuple[int, ...]:
    """One that hides some of a sample's keys, on the sides where the caller's does."""
    return tuple(-1 if reach < 0 else 7 for reach in given)


def seed(dropout_p: float) -> Operand | None:
    return Operand((), torch.int64, values=(0x5EED5EED5EED,)) if dropout_p else None


def filled(operand: Operand, generator: torch.Generator) -> Tensor:
    """On the CPU. Values are multiples of a power of two, so that a first product is exact and
    ReLU's kink lies on the same side in every precision."""
    if operand.values is not None:
        return torch.tensor(operand.values, dtype=operand.dtype, device="cpu").view(operand.shape)
    shape = operand.shape[::-1] if operand.is_transposed else operand.shape
    x = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    x = x.t() if operand.is_transposed else x
    if operand.dtype is torch.bool:
        return x > -0.5
    scale = 2.0 ** -(x.shape[1].bit_length() // 2) if x.dim() == 2 else 1.0
    return ((x * 8).round() * (scale / 8)).to(operand.dtype)
