"""What the sweep times."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

OURS, TORCH = "fusedformer", "torch"
INFERENCE, TRAINING, BOTH = (False,), (True,), (False, True)


class Contender(NamedTuple):
    call: Callable[..., Tensor]
    module: nn.Module = nn.Module()  # whose weights get gradients


class Subject(NamedTuple):
    name: str
    size: str
    contenders: Mapping[str, Contender]
    inputs: Sequence[Tensor] = ()
    passes: Sequence[bool] = BOTH  # whether with gradients


def against_torch(
    name: str,
    size: str,
    ours: Callable[..., Tensor],
    torchs: Callable[..., Tensor],
    inputs: Sequence[Tensor],
) -> Subject:
    return Subject(name, size, {OURS: Contender(ours), TORCH: Contender(torchs)}, inputs)


def random(dtype: torch.dtype, *shape: int, strided: bool = False) -> Tensor:
    x = torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) == 2 else 1)
    return (x.mT.contiguous().mT if strided else x).to(dtype)


def label(kind: str, *sizes: int) -> str:
    return f"{kind} {'×'.join(map(str, sizes))}"
