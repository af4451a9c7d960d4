"""Whether a module can be replaced by a kernel without anybody noticing."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as module_globals

from fusedformer.nn.provenance import foreign_code, is_library_function
from fusedformer.ops import tracing

# transformers leaves these hooks on every layer after one call that asks for hidden states. They
# are idle in other calls.
_IDLE_HOOKS = ("transformers.utils.output_capturing",)
# FSDP's hooks gather weights. They must run, but do not look at the activations.
_BLIND_HOOKS = (*_IDLE_HOOKS, "torch.distributed.fsdp")
_ORDINARY_WEIGHTS = (*tracing.PLAIN_TENSORS, *tracing.TRACED_TENSORS)


def _is_hooked(module: nn.Module, harmless: tuple[str, ...]) -> bool:
    state = module.__dict__
    if state["_backward_hooks"] or state["_backward_pre_hooks"]:
        return True
    if not (state["_forward_hooks"] or state["_forward_pre_hooks"]):
        return False
    hooks = (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values())
    return not all(str(getattr(hook, "__module__", "")).startswith(harmless) for hook in hooks)


def output_collector() -> Any:
    """The variable in which transformers' hooks find what to collect, or None if it is unknown."""
    return getattr(sys.modules.get(_IDLE_HOOKS[0]), "_active_collector", None)


def global_observer() -> str | None:
    """Names what watches every module or every torch call, and so needs the model's own code."""
    if (
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    ):
        return "a global module hook"
    active = tracing.active()
    return None if active is None else active.observer


def is_plain(module: Any, cls: type) -> bool:
    """Whether `module` is exactly a `cls`, and nothing depends on its being called."""
    is_exact = type(module) is cls
    return is_exact and not _is_hooked(module, _IDLE_HOOKS) and foreign_code(module) is None


def is_observed(module: nn.Module) -> bool:
    """Whether a hook, or code that we do not know, can see what goes in and out of `module`."""
    return _is_hooked(module, _BLIND_HOOKS) or foreign_code(module) is not None


def has_own_tensors(module: nn.Module) -> bool:
    """Whether its weights are of a subclass, which decides for itself what a product is."""
    for weight in module._parameters.values():
        cls = type(weight)
        # FSDP's shards become plain tensors before the module runs.
        if weight is not None and cls not in _ORDINARY_WEIGHTS and cls.__name__ != "DTensor":
            return True
    return False


def is_stock(module: Any, source: str, names: Sequence[str]) -> bool:
    """`is_plain` for a class that is known by its name and its Python module."""
    cls = type(module)
    return cls.__name__ in names and cls.__module__ == source and is_plain(module, cls)


def is_transposed_linear(module: Any) -> bool:
    """GPT-2's `Conv1D`, whose weight is (inputs, outputs)."""
    return is_stock(module, "transformers.pytorch_utils", ("Conv1D",))


def is_rms_norm(module: Any) -> bool:
    return is_stock(module, "transformers.models.t5.modeling_t5", ("T5LayerNorm",))


def has_kernel(module: Any) -> bool:
    """Whether `module` is a plain one of the kinds that the fused blocks know."""
    if type(module) in (nn.Linear, nn.LayerNorm, nn.Dropout, nn.Embedding):
        return is_plain(module, type(module)) and not has_own_tensors(module)
    if is_transposed_linear(module) or is_rms_norm(module):
        return not has_own_tensors(module)
    return bool(activation_name(module))


def is_tokenwise(module: Any) -> bool:
    """Whether `module` is known to treat every token alike, so that it may be given packed ones."""
    if type(module) in (nn.Linear, nn.LayerNorm, nn.Dropout, nn.Identity):
        return not (is_observed(module) or has_own_tensors(module))
    if type(module).__module__ == "peft.tuners.lora.layer":
        return _is_tokenwise_lora(module)
    return has_kernel(module)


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


_FUNCTIONS: dict[Callable[..., Any], str] = {
    function: function.__name__
    for function in (F.relu, torch.relu, F.gelu, F.silu, torch.tanh, torch.sigmoid)
    if is_library_function(function)
}
_MODULES = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid"}
_TRANSFORMERS_MODULES = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "SiLUActivation": "silu",
}
_HUB_LAYERS = {
    "GELUActivation": "Gelu",
    "GELUTanh": "GeluTanh",
    "NewGELUActivation": "NewGELU",
    "SiLUActivation": "Silu",
}


def activation_name(activation: Any) -> str | None:
    """The kernels' name for a function or module, or None if it has to be called."""
    if not isinstance(activation, nn.Module):
        return next((name for known, name in _FUNCTIONS.items() if known is activation), None)
    cls = type(activation)
    if not is_plain(activation, cls) and not _has_hub_kernel(activation):
        return None
    if cls is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    if cls.__module__ == "transformers.activations":
        name = _TRANSFORMERS_MODULES.get(cls.__name__)
        return name if "act" not in activation.__dict__ or _holds(activation, name) else None
    return _MODULES.get(cls)


def _has_hub_kernel(activation: nn.Module) -> bool:
    """On a GPU, transformers gives an activation the forward of a kernel that does the same."""
    state = activation.__dict__
    forward = state.get("forward")
    if not isinstance(forward, MethodType) or _is_hooked(activation, _IDLE_HOOKS):
        return False
    # Older versions of `kernels` do not note the repository, which the path in the cache names.
    origin = getattr(state.get("_kernel_repo"), "_repo_id", None)
    origin = origin or forward.__func__.__code__.co_filename.replace("--", "/")
    layer = _HUB_LAYERS.get(type(activation).__name__)
    return "kernels-community/activation" in origin and forward.__qualname__ == f"{layer}.forward"


def _holds(activation: Any, name: str | None) -> bool:
    """transformers' GELUs call the function in their attribute `act`."""
    act = activation.act
    if isinstance(act, MethodType):
        return act.__self__ is activation and is_library_function(act.__func__)
    if isinstance(act, partial) and act.keywords == {"approximate": "tanh"}:
        return name == "gelu_tanh" and activation_name(act.func) == "gelu"
    return activation_name(act) == name
