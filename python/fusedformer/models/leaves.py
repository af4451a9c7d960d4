"""Products and norms that are fused by themselves, because no family describes their layer."""

from typing import Any

from torch import Tensor, nn
from torch._C import _is_torch_function_mode_enabled

from fusedformer.layers.norms import as_norm
from fusedformer.layers.steps import STEPS
from fusedformer.models import functions
from fusedformer.models.fused_module import FusedAlone
from fusedformer.models.interception import outside_interception


class FusedLeaf(FusedAlone):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not self.replaced_code():
            if _is_torch_function_mode_enabled():
                out = outside_interception(self.on_kernels, args[0])
            else:
                out = self.on_kernels(args[0])
            if out is not None:
                return out
        return self.original.forward(self, *args, **kwargs)

    def on_kernels(self, x: Any) -> Tensor | None:
        """None leaves the call to the module's own code, as does a weight computed on demand."""
        raise NotImplementedError


class FusedProjection(FusedLeaf):
    """An `nn.Linear`, or transformers' `Conv1D`, which stores its weight the other way round."""

    def on_kernels(self, x: Any) -> Tensor | None:
        own = self._parameters
        if (weight := own.get("weight")) is None or "bias" not in own:
            return None
        if self.original is nn.Linear:
            return functions.linear(x, weight, own["bias"])
        return (
            functions.linear(x, weight.t(), own["bias"]) if type(weight) is nn.Parameter else None
        )


class FusedTorchNorm(FusedLeaf):
    normalized_shape: Any
    eps: Any

    def on_kernels(self, x: Any) -> Tensor | None:
        own = self._parameters
        if "weight" not in own:
            return None
        if self.original is nn.RMSNorm:
            return functions.rms_norm(x, self.normalized_shape, own["weight"], self.eps)
        if "bias" not in own:
            return None
        return functions.layer_norm(x, self.normalized_shape, own["weight"], own["bias"], self.eps)


class FusedRmsNorm(FusedLeaf):
    """One of transformers' RMSNorms."""

    def on_kernels(self, x: Any) -> Tensor | None:
        weight, norm = self._parameters.get("weight"), as_norm(self)
        if weight is None or norm is None or not functions.suits_norm(x, weight, None, norm.width):
            return None
        return STEPS.add_norm(x, None, 0.0, norm)


def leaf_mixin(module: nn.Module) -> type[FusedLeaf] | None:
    cls = type(module)
    if cls is nn.Linear or (cls.__module__, cls.__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    ):
        return FusedProjection
    if cls is nn.LayerNorm or cls is nn.RMSNorm:
        return FusedTorchNorm
    return None if as_norm(module) is None else FusedRmsNorm
