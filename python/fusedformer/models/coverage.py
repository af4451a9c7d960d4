"""Which of a model's products run on our kernels, counted by their weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedformer.layers.description import Adapted, Dense, Layer, Leaf, Opaque, leaves_of
from fusedformer.layers.drop_in import DropIn
from fusedformer.layers.inspection import global_observer, has_own_tensors
from fusedformer.layers.provenance import foreign_code
from fusedformer.models.attention import call_obstacle
from fusedformer.models.bound_layer import BoundLayer
from fusedformer.models.families.paths import find
from fusedformer.models.heads import FusedTokenHead
from fusedformer.models.interception import FusedCaller
from fusedformer.models.layer import FusedLayer
from fusedformer.models.leaves import FusedProjection
from fusedformer.nn import FeedForward, MultiheadAttention
from fusedformer.nn.transformer_layers import TorchLayer

_LOOKUPS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm)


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
    if isinstance(layer := _bound_whole(module), str):
        return layer
    return call_obstacle(layer.traits, {}) or list(leaves_of(layer.chain.layers[0]))


def layer_of(module: Any) -> Layer | None:
    if isinstance(module, TorchLayer):
        return module.describe()
    bound = _bound_whole(module) if isinstance(module, FusedLayer) else None
    return bound.chain.layers[0] if isinstance(bound, BoundLayer) else None


def _bound_whole(module: FusedLayer) -> BoundLayer | str:
    cross = module._description.cross_attention
    memory = find(module, cross.module) if cross is not None else None
    return module.bound({"encoder_hidden_states": memory})


def parts_of_fused_layers(modules: list[nn.Module]) -> set[nn.Module]:
    """The modules that a fused layer does the work of, and so never calls."""
    parts: set[nn.Module] = set()
    for module in modules:
        leaves = None if isinstance(module, FusedProjection) else leaves_in(module)
        if isinstance(leaves, list):
            called = (
                x.module
                for x in leaves
                if isinstance(x, (Adapted, Opaque)) and isinstance(x.module, nn.Module)
            )
            parts |= set(module.modules()) - {part for x in called for part in x.modules()}
    return parts


def products(model: nn.Module) -> Iterator[Product]:
    reasons: dict[Any, str | None] = {}
    for module in model.modules():  # parents first, so that a child has the last word
        leaves = leaves_in(module)
        if isinstance(leaves, str):
            reasons |= dict.fromkeys(module.modules(), leaves)
            continue
        for leaf in leaves or ():
            if isinstance(leaf, Adapted):
                reasons |= dict.fromkeys(leaf.module.modules())
            elif not isinstance(leaf, Opaque):
                reasons[leaf.module] = None
            elif isinstance(leaf.module, nn.Module):
                reasons |= dict.fromkeys(leaf.module.modules(), _why_called(leaf.module))
    for name, module in model.named_modules():
        if (weights := _matrix_weights(module)) and "parametrizations" not in name.split("."):
            yield Product(
                name or "the model",
                weights,
                reasons[module] if module in reasons else _why_unfused(module),
            )


def share_fused(model: nn.Module) -> float | None:
    """In percent, rounded down so that 100 means all. None for a model without products."""
    found = list(products(model))
    total, ours = sum(x.weights for x in found), sum(x.weights for x in found if x.reason is None)
    return 1000 * ours // total / 10 if total else None


def _why_unfused(module: nn.Module) -> str | None:
    if isinstance(module, FusedCaller) and hasattr(module, "in_features"):
        return "its own code calls the product, which is fused only for large inputs"
    if isinstance(module, nn.modules.conv._ConvNd):
        return "it is a convolution"
    if type(module) is nn.Linear:
        return (
            "its forward is replaced"
            if "forward" in vars(module)
            else "it is not fused: call ff.fuse(model)"
        )
    return f"it is a {type(module).__name__}"


def _why_called(module: nn.Module) -> str:
    if has_own_tensors(module):
        return f"its weight is a {type(next(module.parameters())).__name__}"
    if isinstance(module, nn.Linear) and (code := foreign_code(module)):
        return f"{code} is replaced"
    return "it has a hook, an adapter or an unknown class"


def _matrix_weights(module: Any) -> int:
    if isinstance(module, _LOOKUPS):
        return 0
    if isinstance(module, nn.MultiheadAttention):
        return module.embed_dim * (module.embed_dim + module.kdim + module.vdim)
    # A quantized weight is packed, or has another shape. An adapter has a module for its own.
    if hasattr(module, "in_features") and not hasattr(module, "base_layer"):
        return int(module.in_features * getattr(module, "out_features", 0))
    # A mixture of experts keeps its matrices in one parameter for each projection.
    own = module._parameters.items()
    matrices = (x for name, x in own if name == "weight" or name.endswith("_proj"))
    return sum(x.numel() for x in matrices if isinstance(x, Tensor) and x.dim() >= 2)
