"""Turning a model's modules into the leaves of a layer's description."""

from typing import Any

from torch import nn

from fusedformer.layers.activations import activation_name
from fusedformer.layers.description import Adapted, Dense, Dropout, Norm, Opaque, Projection, Scale
from fusedformer.layers.inspection import (
    LORA,
    has_own_tensors,
    is_conv1d,
    is_observed,
    is_plain,
    is_stock,
)
from fusedformer.layers.int8_weight import Int8Weight
from fusedformer.layers.norms import as_norm

_DINOV2 = "transformers.models.dinov2.modeling_dinov2"


def projection(module: Any) -> Projection:
    is_transposed = is_conv1d(type(module))
    expected = type(module) if is_transposed else nn.Linear
    if is_plain(module, expected) and not has_own_tensors(module):
        return dense(module, is_transposed=is_transposed)
    return (_lora(module) if is_stock(module, LORA, ("Linear",)) else None) or opaque(module)


def _lora(module: Any) -> Dense | Adapted | None:
    """None where PEFT has to be called."""
    base, is_merged = projection(module.base_layer), bool(module.merged_adapters)
    # Calling a disabled layer unmerges it.
    if not isinstance(base, Dense) or base.is_int8 or (module.disable_adapters and is_merged):
        return None
    active = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or is_merged or not active:
        return base
    name = active[0]
    down, up = projection(module.lora_A[name]), projection(module.lora_B[name])
    scaling, dropped = module.scaling[name], dropout(module.lora_dropout[name])
    if (
        len(active) == 1
        and name not in module.lora_variant
        and isinstance(down, Dense)
        and isinstance(up, Dense)
        and down.module.bias is up.module.bias is None
        and isinstance(scaling, (int, float))
        and not isinstance(dropped, Opaque)
    ):
        return Adapted(module, base, down, up, scaling, dropped)
    return None


def dense(module: nn.Module, **fields: Any) -> Dense:
    leaf = Dense(module, **fields)
    return leaf._replace(is_int8=isinstance(module._parameters.get(leaf.names[0]), Int8Weight))


def norm(module: Any) -> Norm | Opaque:
    is_ours = is_plain(module, type(module)) and not has_own_tensors(module)
    return (as_norm(module) if is_ours else None) or opaque(module)


def optional_norm(module: Any) -> Norm | Opaque | None:
    return None if module is None or is_plain(module, nn.Identity) else norm(module)


def scale(module: Any) -> Scale | Opaque:
    if is_stock(module, _DINOV2, ("Dinov2LayerScale",)) and not has_own_tensors(module):
        return Scale(module, ("lambda1", None))
    return opaque(module)


def dropout(given: Any, is_training: bool = False) -> Dropout:
    """A probability applies only in training. A module knows by itself whether it is."""
    if given is None or isinstance(given, (int, float)):
        return float(given or 0) if is_training else 0.0
    if is_plain(given, nn.Dropout):
        return float(given.p) if given.training else 0.0
    is_idle = is_stock(given, _DINOV2, ("Dinov2DropPath",)) and not given.training
    return 0.0 if is_idle or is_plain(given, nn.Identity) else opaque(given)


def activation(given: Any) -> str | Opaque:
    return activation_name(given) or Opaque(given)


def opaque(module: Any) -> Opaque:
    return Opaque(module, is_tokenwise(module))


def is_tokenwise(module: Any) -> bool:
    """Whether `module` is known to treat every token alike."""
    cls = type(module)
    if cls.__module__ == LORA:
        return _is_tokenwise_lora(module)
    if is_stock(module, "peft.utils.other", ("ModulesToSaveWrapper",)):
        return all(map(is_tokenwise, (module.original_module, *module.modules_to_save.values())))
    is_known = (
        cls in (nn.Linear, nn.Dropout, nn.Identity, nn.Embedding)
        or is_conv1d(cls)
        or as_norm(module) is not None
    )
    return is_known and not (is_observed(module) or has_own_tensors(module))


def _is_tokenwise_lora(module: Any) -> bool:
    """Other variants than DoRA look at positions, or at the whole batch."""
    if type(module).__name__ != "Linear" or is_observed(module):
        return False
    tables = module.lora_A, module.lora_B, module.lora_dropout
    return (
        all(type(x).__name__ == "DoraLinearVariant" for x in module.lora_variant.values())
        and is_tokenwise(module.base_layer)
        and all(is_tokenwise(part) for table in tables for part in table.values())
        and not any(map(is_observed, module.lora_magnitude_vector.values()))
    )
