"""The one rule for "the same answer", for outputs and gradients alike."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def largest_error(actual: Tensor, exact: Tensor) -> float:
    """NaN if either has one, so that no comparison with a tolerance passes."""
    difference = (actual.double() - exact).masked_fill(actual == exact, 0)
    return difference.abs().max().item() if exact.numel() else 0.0


def tolerance(eager: Tensor, exact: Tensor) -> float:
    """Twice eager PyTorch's own error against the float64 result, plus four rounding steps."""
    largest = exact.abs().max().item() if exact.numel() else 0.0
    return 2 * largest_error(eager, exact) + 4 * torch.finfo(eager.dtype).eps * largest


def share_of_tolerance(
    actual: Sequence[Tensor], eager: Sequence[Tensor], exact: Sequence[Tensor]
) -> float:
    """The worst over several results. 1 or less passes, and NaN does not."""
    shares = [
        largest_error(found, truth) / max(tolerance(rounded, truth), 1e-300)
        for found, rounded, truth in zip(actual, eager, exact, strict=True)
    ]
    return math.nan if any(map(math.isnan, shares)) else max(shares)
