from torch import Tensor

from fusedformer.reference.dropout import dropout
from fusedformer.reference.precision import widened
from fusedformer.reference.softmax import probabilities


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    scale: float,
    is_causal: bool,
    dropout_p: float,
    dropout_rows: Tensor | None = None,
) -> Tensor:
    """On (samples, heads, tokens, width). Groups of query heads may share a key or value head."""

    def per_head(x: Tensor) -> Tensor:
        if x.shape[1] != query.shape[1]:
            x = x.repeat_interleave(query.shape[1] // x.shape[1], dim=1)
        return x

    scores = widened(query) @ per_head(widened(key)).transpose(-2, -1) * scale
    weights = dropout(probabilities(scores, mask, is_causal), seed, dropout_p, dropout_rows)
    return (weights @ per_head(widened(value))).to(query.dtype)
