import torch
from torch import Tensor

from fusedformer.reference.dropout import dropout
from fusedformer.reference.precision import widened


def probabilities(scores: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    """Softmax of scaled scores, with zeros in a row whose every key is masked."""
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -torch.inf)
    elif mask is not None:
        scores = scores + mask.to(scores.dtype)
    if is_causal:
        queries, keys = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(keys > queries[:, None], -torch.inf)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def softmax(
    scores: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    scale: float,
    is_causal: bool,
    dropout_p: float,
) -> Tensor:
    weights = probabilities(widened(scores) * scale, mask, is_causal)
    return dropout(weights, seed, dropout_p).to(scores.dtype)
