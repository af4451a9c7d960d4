from torch import Tensor

from fusedformer.reference.dropout import dropout
from fusedformer.reference.linear import linear


def feed_forward(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
    activation: int,
    dropout_p: float,
) -> Tensor:
    hidden = linear(x, w1, b1, activation)
    if up is not None:
        hidden = hidden * linear(x, up, None)
    return linear(dropout(hidden, seed, dropout_p), w2, b2)
