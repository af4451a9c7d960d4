import torch
from torch import Tensor

from fusedformer.reference.dropout import dropout
from fusedformer.reference.precision import widened


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool
) -> Tensor:
    out = widened(x)
    if centered:
        # Measuring from a value between two of the row's makes a constant row exactly zero. The one
        # nearest to zero rounds the others least.
        a, b = out[..., :1].detach(), out[..., -1:].detach()
        out = out - torch.minimum(torch.maximum(a, b), torch.minimum(a, b).relu())
        out = out - out.mean(-1, keepdim=True)
    out = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        out = out * weight
    if bias is not None:
        out = out + bias
    return out.to(x.dtype)


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    eps: float,
    centered: bool,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    """The normalised sum, and the sum."""
    total = x if seed is None else dropout(widened(x), seed, dropout_p)
    if residual is not None:
        total = (total + residual).to(torch.promote_types(x.dtype, residual.dtype))
    else:
        total = total.to(x.dtype)
    return normalize(total, weight, bias, eps, centered), total
