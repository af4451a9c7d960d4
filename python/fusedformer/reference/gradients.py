from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]
Gradients = Sequence[Tensor | None]


def differentiate(
    function: Callable[..., Tensors], inputs: Sequence[Any], needs: Sequence[bool], grads: Gradients
) -> Gradients:
    """The gradients of `function`, themselves differentiable if gradients are being recorded."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart the gradients of a tensor that is passed twice.
        inputs = [x.view_as(x) if need else x for x, need in zip(inputs, needs, strict=True)]
        pairs = zip(function(*inputs), grads, strict=False)
        used = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
    if not used:
        return [None] * len(needs)
    outputs, incoming = zip(*used, strict=True)
    found = iter(
        torch.autograd.grad(outputs, wanted, incoming, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if need else None for need in needs]
