import torch.nn.functional as F
from torch import Tensor

from fusedformer.reference.activation import ACTIVATIONS, NAMES
from fusedformer.reference.dropout import dropout


def activated(x: Tensor, gate: Tensor | None, activation: int) -> Tensor:
    x = ACTIVATIONS[NAMES[activation]](x)
    return x if gate is None else x * gate


def low_rank_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    gate: Tensor | None,
    seed: Tensor | None,
    activation: int,
    scaling: float,
    dropout_p: float,
) -> Tensor:
    x = activated(x, gate, activation)
    update = F.linear(F.linear(dropout(x, seed, dropout_p), down), up)
    return F.linear(x, weight, bias) + update * scaling
