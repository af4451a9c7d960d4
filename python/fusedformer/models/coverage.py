"""Which of a model's products run on our kernels, counted by their weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedformer.nn.inspection import has_own_tensors
from fusedformer.nn.provenance import foreign_code

_LOOKUPS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm)
_OUTSIDE = "it is outside the fused layers"


class Product(NamedTuple):
    name: str
    weights: int
    # Why it runs on torch, if it does.
    reason: str | None


def products(model: nn.Module, on_kernels: dict[Any, str | None]) -> Iterator[Product]:
    """`on_kernels` has None for each module that a kernel replaces, and a reason for the others
    that lie in a fused layer."""
    for name, module in model.named_modules():
        if (weights := _matrix_weights(module)) and "parametrizations" not in name.split("."):
            yield Product(name or "the model", weights, on_kernels.get(module, _OUTSIDE))


def why_called(module: nn.Module) -> str:
    """For a module in a fused layer that no kernel replaces."""
    if has_own_tensors(module):
        return f"its weight is a {type(module.weight).__name__}"
    if type(module) is nn.Linear and (code := foreign_code(module)):
        return f"{code} is replaced"
    return "it has a hook, an adapter or an unknown class"


def _matrix_weights(module: Any) -> int:
    if isinstance(module, _LOOKUPS):
        return 0
    if isinstance(module, nn.MultiheadAttention):
        return module.embed_dim * (module.embed_dim + module.kdim + module.vdim)
    # A quantized weight is packed, or has another shape. An adapter has a module for its own.
    if hasattr(module, "in_features") and not hasattr(module, "base_layer"):
        return module.in_features * getattr(module, "out_features", 0)
    weight = getattr(module, "weight", None) if "weight" in module._parameters else None
    return weight.numel() if isinstance(weight, Tensor) and weight.dim() >= 2 else 0
