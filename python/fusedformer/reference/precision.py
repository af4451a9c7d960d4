import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """`x` in at least float32, the precision of every reduction."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
