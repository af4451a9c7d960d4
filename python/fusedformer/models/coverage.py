"""Which of a model's products run on our kernels, counted by their weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedformer.layers.description import Dense, Leaf, Opaque, leaves_of
from fusedformer.layers.drop_in import DropIn
from fusedformer.layers.inspection import global_observer, has_own_tensors
from fusedformer.layers.provenance import foreign_code
from fusedformer.models.attention import call_obstacle
from fusedformer.models.families.paths import find
from fusedformer.models.heads import FusedProjection, FusedTokenHead
from fusedformer.models.layer import FusedLayer
from fusedformer.nn import FeedForward, MultiheadAttention
from fusedformer.nn.transformer_layers import TorchLayer

_LOOKUPS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm)
_OUTSIDE = "it is outside the fused layers"


class Product(NamedTuple):
    name: str
    weights: int
    # Why it runs on torch, if it does.
    reason: str | None


def leaves_in(module: Any) -> list[Leaf] | str | None:
    """What a fused module replaces or calls, or why it runs its own code. None for any other."""
    if isinstance(module, DropIn) and (obstacle := module.left_to_torch()):
        return obstacle
    if isinstance(module, (TorchLayer, FeedForward)):
        return list(leaves_of(module.describe()))
    if isinstance(module, MultiheadAttention):
        return [Opaque(x) if has_own_tensors(x) else Dense(x) for x in (module, module.out_proj)]
    if not isinstance(module, (FusedLayer, FusedTokenHead, FusedProjection)):
        return None
    if observer := global_observer():
        return f"{observer} is active"
    if isinstance(module, FusedProjection):
        return module.replaced_code() or (
            _why_called(module) if has_own_tensors(module) else [Dense(module)]
        )
    if isinstance(module, FusedTokenHead):
        return bound if isinstance(bound := module.bind(), str) else list(leaves_of(bound))
    cross = module._description.cross_attention
    memory = find(module, cross.module) if cross is not None else None
    layer = module.bound({"encoder_hidden_states": memory})
    if isinstance(layer, str):
        return layer
    return call_obstacle(layer.traits, {}) or list(leaves_of(layer.chain.layers[0]))


def products(model: nn.Module) -> Iterator[Product]:
    reasons: dict[Any, str | None] = {}
    for module in model.modules():  # parents first, so that a child has the last word
        leaves = leaves_in(module)
        if isinstance(leaves, str):
            reasons |= dict.fromkeys(module.modules(), leaves)
            continue
        for leaf in leaves or ():
            if not isinstance(leaf, Opaque):
                reasons[leaf.module] = None
            elif isinstance(leaf.module, nn.Module):
                reasons |= dict.fromkeys(leaf.module.modules(), _why_called(leaf.module))
    for name, module in model.named_modules():
        if (weights := _matrix_weights(module)) and "parametrizations" not in name.split("."):
            yield Product(name or "the model", weights, reasons.get(module, _OUTSIDE))


def _why_called(module: nn.Module) -> str:
    if has_own_tensors(module):
        return f"its weight is a {type(next(module.parameters())).__name__}"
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
