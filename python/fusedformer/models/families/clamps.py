"""How some families keep float16 hidden states finite."""

import torch
from torch import Tensor

_LARGEST = torch.finfo(torch.float16).max
_WITH_HEADROOM = _LARGEST - 1000


def clamp_always(x: Tensor) -> Tensor:
    return x.clamp(-_WITH_HEADROOM, _WITH_HEADROOM)


def clamp_overflow(x: Tensor) -> Tensor:
    limit = torch.where(x.isinf().any(), _WITH_HEADROOM, _LARGEST)
    return x.clamp(-limit, limit)
