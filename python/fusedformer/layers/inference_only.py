"""Modules around int8 weights refuse to train, move or be saved, before anything has changed."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from fusedformer.layers.int8_weight import Int8Weight
from fusedformer.ops.int8_linear import refuse

_MARK = "_fusedformer_quantized"
_SAVING = "save a checkpoint (pickling the whole model works)"


class MayBeQuantized(nn.Module):
    """A base of every class that `fuse` gives a module."""

    def train(self, mode: bool = True) -> Any:
        if mode and _MARK in vars(self):
            refuse("train")
        return super().train(mode)

    def _apply(self, fn: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        weight = first_int8_weight(self) if _MARK in vars(self) else None
        if weight is not None and type(fn(weight)) is not Int8Weight:
            refuse("convert the weights")
        return super()._apply(fn, *args, **kwargs)


def first_int8_weight(module: nn.Module) -> Int8Weight | None:
    return next((x for x in module.parameters() if isinstance(x, Int8Weight)), None)


def guard(owner: Any) -> None:
    """For a module or a pipeline. Most ways of saving write some file before they read a weight."""
    names = ["state_dict", "save_pretrained", "push_to_hub"]
    if any(cls.__module__.startswith("sentence_transformers.") for cls in type(owner).__mro__):
        names.append("save")
    actions = dict.fromkeys(names, _SAVING) | {"load_state_dict": "load a checkpoint"}
    vars(owner)[_MARK] = True
    for name, action in actions.items():
        if hasattr(type(owner), name):
            vars(owner)[name] = partial(refuse, action)
