"""An unfused model with its float32 products on torch's own oneDNN.

torch's default is MKL, which on some AMD processors reaches under half of the peak. This baseline
shows how much of a speed-up is left without that handicap.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

NAME = "PyTorch on oneDNN"


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, (for_x, for_weight, for_bias) = grad.flatten(0, -2), ctx.needs_input_grad
        return (
            _product(grad, weight.t()) if for_x else None,
            _product(rows.t(), x.flatten(0, -2).t()) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


linear = _Product.apply


class _Linear(nn.Module):
    def __init__(self, stock: nn.Linear | Conv1D, prepacks: bool) -> None:
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias
        if isinstance(stock, Conv1D):
            self.weight = nn.Parameter(stock.weight.detach().t().contiguous())
        weight = self.weight.detach()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, None) if prepacks else None

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _Product.apply(x, self.weight, self.bias)
        return _product(x, self.weight if self.packed is None else self.packed, self.bias)


def copy_of(model: nn.Module, prepacks: bool = False) -> Any:
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D):
                setattr(parent, name, _Linear(child, prepacks))
    return model
