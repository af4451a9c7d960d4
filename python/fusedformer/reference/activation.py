from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def _identity(x: Tensor) -> Tensor:
    return x


def _gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


# Kernels know an activation by its position here.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: _identity,
    "gelu": F.gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
NAMES = tuple(ACTIVATIONS)


def activate(x: Tensor, activation: int) -> Tensor:
    return ACTIVATIONS[NAMES[activation]](x)
