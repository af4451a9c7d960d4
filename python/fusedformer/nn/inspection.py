"""Whether a module can be replaced by a kernel without anybody noticing."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as module_globals

# transformers leaves these hooks on every layer after one call that asks for hidden states. They
# are idle in other calls.
_IDLE_HOOKS = ("transformers.utils.output_capturing",)
# FSDP's hooks gather weights. They must run, but do not look at the activations.
_BLIND_HOOKS = (*_IDLE_HOOKS, "torch.distributed.fsdp")


def _is_hooked(module: nn.Module, harmless: tuple[str, ...]) -> bool:
    state = module.__dict__
    if "forward" in state or state["_backward_hooks"] or state["_backward_pre_hooks"]:
        return True
    if not (state["_forward_hooks"] or state["_forward_pre_hooks"]):
        return False
    hooks = (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values())
    return not all(str(getattr(hook, "__module__", "")).startswith(harmless) for hook in hooks)


def output_collector() -> Any:
    """The variable in which transformers' hooks find what to collect, or None if it is unknown."""
    return getattr(sys.modules.get(_IDLE_HOOKS[0]), "_active_collector", None)


def has_global_hooks() -> bool:
    return bool(
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


def is_plain(module: Any, cls: type) -> bool:
    """Whether `module` is exactly a `cls`, and nothing depends on its being called."""
    is_exact = type(module) is cls
    return is_exact and not _is_hooked(module, _IDLE_HOOKS)


def is_observed(module: nn.Module) -> bool:
    """Whether a hook can see what goes in and out of `module`."""
    return _is_hooked(module, _BLIND_HOOKS)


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
        return not _is_hooked(module, _IDLE_HOOKS)
    return is_transposed_linear(module) or is_rms_norm(module) or bool(activation_name(module))


def is_tokenwise(module: Any) -> bool:
    """Whether `module` is known to treat every token alike, so that it may be given packed ones."""
    if type(module) in (nn.Linear, nn.LayerNorm, nn.Dropout, nn.Identity):
        return not is_observed(module)
    if type(module).__module__ == "peft.tuners.lora.layer":
        return not any(is_observed(part) for part in module.modules())
    return has_kernel(module)


_FUNCTIONS: dict[Callable[..., Any], str] = {
    F.relu: "relu",
    torch.relu: "relu",
    F.gelu: "gelu",
    F.silu: "silu",
    torch.tanh: "tanh",
    torch.sigmoid: "sigmoid",
}
_MODULES = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid"}
_TRANSFORMERS_MODULES = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "SiLUActivation": "silu",
}


def activation_name(activation: Any) -> str | None:
    """The kernels' name for a function or module, or None if it has to be called."""
    if not isinstance(activation, nn.Module):
        return next((name for known, name in _FUNCTIONS.items() if known is activation), None)
    cls = type(activation)
    if not is_plain(activation, cls):
        return None
    if cls is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    if cls.__module__ == "transformers.activations":
        return _TRANSFORMERS_MODULES.get(cls.__name__)
    return _MODULES.get(cls)
