"""Turning a model's modules into the leaves of a layer's description."""

from typing import Any

from torch import nn

from fusedformer.layers.activations import activation_name
from fusedformer.layers.description import Dense, Dropout, Norm, Opaque, Projection
from fusedformer.layers.inspection import has_own_tensors, is_observed, is_plain, is_stock


def projection(module: Any) -> Projection:
    is_transposed = is_stock(module, "transformers.pytorch_utils", ("Conv1D",))
    if (is_transposed or is_plain(module, nn.Linear)) and not has_own_tensors(module):
        return Dense(module, is_transposed=is_transposed)
    return opaque(module)


def norm(module: Any) -> Norm | Opaque:
    if is_plain(module, nn.LayerNorm) and len(module.normalized_shape) == 1:
        leaf = Norm(module, module.eps, module.normalized_shape[0], is_centered=True)
    elif is_stock(module, "transformers.models.t5.modeling_t5", ("T5LayerNorm",)):
        leaf = Norm(module, module.variance_epsilon, module.weight.shape[0], is_centered=False)
    else:
        return opaque(module)
    return opaque(module) if has_own_tensors(module) else leaf


def dropout(given: Any, is_training: bool = False) -> Dropout:
    """A probability applies only in training. A module knows by itself whether it is."""
    if given is None or isinstance(given, (int, float)):
        return float(given or 0) if is_training else 0.0
    if is_plain(given, nn.Dropout):
        return float(given.p) if given.training else 0.0
    return opaque(given)


def activation(given: Any) -> str | Opaque:
    return activation_name(given) or Opaque(given)


def opaque(module: Any) -> Opaque:
    return Opaque(module, is_tokenwise(module))


def is_tokenwise(module: Any) -> bool:
    """Whether `module` is known to treat every token alike."""
    cls = type(module)
    if cls.__module__ == "peft.tuners.lora.layer":
        return _is_tokenwise_lora(module)
    is_known = (
        cls in (nn.Linear, nn.Dropout, nn.Identity, nn.Embedding)
        or (cls is nn.LayerNorm and len(module.normalized_shape) == 1)
        or (
            cls.__module__.startswith("transformers.") and cls.__name__ in ("Conv1D", "T5LayerNorm")
        )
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
