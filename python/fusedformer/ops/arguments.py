"""Checks and conversions that several ops apply to their arguments."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.reference.activation import NAMES

ACTIVATION_CODES = {name: code for code, name in enumerate(NAMES)}


class ArgumentError(ValueError, RuntimeError):
    """Invalid input. Also a RuntimeError, which is what the torch functions replaced here raise."""


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return repr(value)


def invalid(op: str, name: str, requirement: str, value: Any) -> ArgumentError:
    return ArgumentError(f"{op}: {name} must {requirement}, but is {described(value)}")


def floating_shape(op: str, name: str, x: Tensor, least_rank: int) -> torch.Size:
    if isinstance(x, Tensor) and x.is_floating_point() and len(shape := x.shape) >= least_rank:
        return shape
    raise invalid(op, name, f"be a floating-point tensor of {least_rank} or more dimensions", x)


def check_mask(op: str, name: str, mask: Tensor, dtype: torch.dtype, scores: Sequence[int]) -> None:
    if not isinstance(mask, Tensor) or mask.dtype not in (torch.bool, torch.float32, dtype):
        raise invalid(op, name, f"be a tensor of torch.bool, torch.float32 or {dtype}", mask)
    sizes = mask.shape
    fits = len(sizes) <= len(scores)
    for size, wanted in zip(sizes[::-1], scores[::-1], strict=False):
        fits = fits and (size == 1 or size == wanted)
    if not fits:
        raise invalid(op, name, f"broadcast to the scores' shape {tuple(scores)}", mask)


def without_causal_bias(mask: Any, like: Tensor, is_causal: bool) -> tuple[Any, bool]:
    """A mask and `is_causal`, which mean the same as one of `torch.nn.attention.bias`'s objects.
    Those are tensors, but their values are undefined."""
    bias = sys.modules.get("torch.nn.attention.bias")
    if bias is None or not isinstance(mask, bias.CausalBias):
        return mask, is_causal
    if mask.variant == bias.CausalVariant.UPPER_LEFT or mask.seq_len_q == mask.seq_len_kv:
        return None, True
    return mask._materialize(like.device), is_causal


def activation_code(op: str, activation: str | None) -> int:
    if activation not in ACTIVATION_CODES:
        raise invalid(op, "activation", f"be one of {NAMES}", activation)
    return ACTIVATION_CODES[activation]


def check_dropout(op: str, dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise invalid(op, "dropout_p", "be between 0 and 1", dropout_p)


def dense_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def as_matrix(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def evenly_spaced(x: Tensor) -> Tensor:
    """`x`, or the same values as a matrix if a kernel could not step through its rows."""
    return x if x.is_contiguous() else as_matrix(x)


def as_grid(x: Tensor, leading: Sequence[int]) -> Tensor:
    """Folds the dimensions before the last three, which broadcast to `leading`, into one."""
    if x.dim() <= 3:
        return x
    if math.prod(x.shape[:-3]) == 1:
        return x.reshape(1, *x.shape[-3:])
    return x.expand(*leading, *x.shape[-3:]).reshape(math.prod(leading), *x.shape[-3:])
