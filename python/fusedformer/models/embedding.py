"""A vocabulary's table in training on a CPU.

Its gradient is nearly all zeros, and too large for the allocator to keep between steps. Faulting
that in 4 KB at a time takes up to a tenth of a small model's step, so it asks for huge pages.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedformer.backends.cpu import extension
from fusedformer.layers.half_weight import HalfWeight
from fusedformer.models.fused_module import FusedAlone
from fusedformer.ops import tracing
from fusedformer.ops.op import is_ordinary

_LEAST_WEIGHTS = 1 << 22


def is_large_table(module: nn.Module) -> bool:
    return (
        type(module) is nn.Embedding
        and module.num_embeddings * module.embedding_dim >= _LEAST_WEIGHTS
    )


class FusedEmbedding(FusedAlone):
    padding_idx: int | None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            ids = args[0]
            weight: Any = self._parameters.get("weight")
            if tracing.active() is None:
                trains = torch.is_grad_enabled() and self._trains_densely(weight)
                if trains and type(ids) is Tensor and not self.replaced_code():
                    return _Lookup.apply(weight, ids, self.padding_idx)
            elif is_dynamo_compiling() and type(weight) is HalfWeight and not self.replaced_code():
                return weight.look_up(ids)  # or Dynamo would break its graph at the subclass
        return self.original.forward(self, *args, **kwargs)

    def _trains_densely(self, weight: Any) -> bool:
        return (
            type(weight) is nn.Parameter
            and weight.is_cpu
            and weight.requires_grad
            and self.max_norm is None
            and not (self.sparse or self.scale_grad_by_freq)
        )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.rows, ctx.padding = len(weight), -1 if padding is None else padding % len(weight)
        return F.embedding(ids, weight, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        if torch.is_grad_enabled() or tracing.active() or not is_ordinary(grad):
            usual = torch.ops.aten.embedding_dense_backward(grad, ids, ctx.rows, ctx.padding, False)
            return usual, None, None
        total = grad.new_empty(ctx.rows, grad.shape[-1])
        extension.prepare_output(total.data_ptr(), total.nbytes)
        total.zero_().index_add_(0, ids.flatten(), grad.reshape(-1, grad.shape[-1]))
        if ctx.padding >= 0:
            total[ctx.padding] = 0
        return total, None, None
