from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def _identity(x: Tensor) -> Tensor:
    return x


def _gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


# Kernels know an activation by its position here.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: _identity,
    "gelu": F.gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "quick_gelu": _quick_gelu,
}
NAMES = tuple(ACTIVATIONS)


def activate(x: Tensor, activation: int) -> Tensor:
    return ACTIVATIONS[NAMES[activation]](x)
