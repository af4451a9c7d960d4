"""Products and norms that are fused by themselves, because no family describes their layer."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.layers.half_weight import HalfWeight
from fusedformer.layers.inspection import is_conv1d
from fusedformer.layers.int8_weight import Int8Weight
from fusedformer.layers.norms import as_norm, small_layer_norm
from fusedformer.layers.provenance import TORCHS_FORWARDS
from fusedformer.layers.steps import STEPS
from fusedformer.models import functions
from fusedformer.models.fused_module import FusedAlone
from fusedformer.models.interception import outside_interception
from fusedformer.models.logits import stand_in
from fusedformer.ops import tracing
from fusedformer.ops.int8_linear import int8_linear


class FusedLeaf(FusedAlone):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        out = None
        if len(args) == 1 and not kwargs:
            (x,) = args
            if type(x) is Tensor and tracing.active() is None:
                out = self.shortcut(x)
            if out is None and not self.replaced_code():
                out = outside_interception(self.on_kernels, x)
        return self.original.forward(self, *args, **kwargs) if out is None else out

    def shortcut(self, x: Tensor) -> Tensor | None:
        """A result without our kernels, such as torch's own where that is faster. Reading the
        weights directly, and not through `Module.__getattr__`, pays for the test."""
        return None

    def on_kernels(self, x: Any) -> Tensor | None:
        """None leaves the call to the module's own code, as does a weight computed on demand."""
        raise NotImplementedError


class FusedProjection(FusedLeaf):
    """An `nn.Linear`, or transformers' `Conv1D`, which stores its weight the other way round."""

    def shortcut(self, x: Tensor) -> Tensor | None:
        if (logits := stand_in(self, x, self._project)) is not None:
            return logits
        own = self._parameters
        if self.original.forward in TORCHS_FORWARDS and "bias" in own:
            weight = own.get("weight")
            if type(weight) is nn.Parameter and functions.leaves_product_to_torch(x, weight):
                return F.linear(x, weight, own["bias"])
        return None

    def _project(self, x: Tensor) -> Tensor:
        out = self.on_kernels(x)
        return self.original.forward(self, x) if out is None else out

    def on_kernels(self, x: Any) -> Tensor | None:
        own = self._parameters
        if (weight := own.get("weight")) is None or "bias" not in own:
            return None
        if isinstance(weight, Int8Weight):
            return int8_linear(x, weight.rows, own["bias"]) if type(x) is Tensor else None
        if isinstance(weight, HalfWeight):
            return weight.project(x, own["bias"]) if type(x) is Tensor else None
        if self.original is nn.Linear:
            return functions.linear(x, weight, own["bias"])
        return (
            functions.linear(x, weight.t(), own["bias"]) if type(weight) is nn.Parameter else None
        )


class FusedTorchNorm(FusedLeaf):
    normalized_shape: Any
    eps: Any

    def shortcut(self, x: Tensor) -> Tensor | None:
        return small_layer_norm(self, self.original, x)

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
    if cls is nn.Linear or is_conv1d(cls):
        return FusedProjection
    if cls is nn.LayerNorm or cls is nn.RMSNorm:
        return FusedTorchNorm
    return None if as_norm(module) is None else FusedRmsNorm
