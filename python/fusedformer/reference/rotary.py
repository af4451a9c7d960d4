import torch
from torch import Tensor

from fusedformer.reference.add_norm import normalize
from fusedformer.reference.precision import widened


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """On (samples, tokens, heads, size)."""
    low, high = heads.chunk(2, -1)
    return heads * cos[:, :, None] + torch.cat([-high, low], -1) * sin[:, :, None]


def rotary(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    heads = widened(x).unflatten(-1, (x.shape[-1] // cos.shape[-1], cos.shape[-1]))
    if weight is not None:
        heads = normalize(heads, weight, None, eps, centered=False)
    return rotate(heads, cos, sin).flatten(-2).to(x.dtype)
