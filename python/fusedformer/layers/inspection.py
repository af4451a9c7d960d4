"""Whether a module can be replaced by a kernel without anybody noticing."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.modules import module as module_globals

from fusedformer.layers.half_weight import HalfWeight
from fusedformer.layers.int8_weight import Int8Weight
from fusedformer.layers.provenance import foreign_code
from fusedformer.ops import tracing

# transformers leaves these hooks on every layer after one call that asks for hidden states. They
# are idle in other calls.
_IDLE_HOOKS = ("transformers.utils.output_capturing",)
# FSDP's hooks gather weights. They must run, but do not look at the activations.
_BLIND_HOOKS = (*_IDLE_HOOKS, "torch.distributed.fsdp")
LORA = "peft.tuners.lora.layer"
_ORDINARY_WEIGHTS = (*tracing.PLAIN_TENSORS, *tracing.TRACED_TENSORS, Int8Weight, HalfWeight)


def is_hooked(module: nn.Module, harmless: tuple[str, ...] = _IDLE_HOOKS) -> bool:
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
    is_exact = type(module) == cls  # noqa: E721 (a leaf that is fused by itself counts too)
    return is_exact and not is_hooked(module) and foreign_code(module) is None


def is_observed(module: nn.Module) -> bool:
    """Whether a hook, or code that we do not know, can see what goes in and out of `module`."""
    return is_hooked(module, _BLIND_HOOKS) or foreign_code(module) is not None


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


def is_conv1d(cls: type) -> bool:
    """transformers' linear layer that stores its weight the other way round."""
    return (cls.__module__, cls.__name__) == ("transformers.pytorch_utils", "Conv1D")


def can_be_skipped(layer: nn.Module) -> bool:
    """Whether its stack may run this layer's arithmetic without calling it."""
    return is_plain(layer, type(layer)) and layer._compiled_call_impl is None
