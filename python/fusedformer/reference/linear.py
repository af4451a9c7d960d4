import torch.nn.functional as F
from torch import Tensor

from fusedformer.reference.activation import activate


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int = 0) -> Tensor:
    return activate(F.linear(x, weight, bias), activation)
