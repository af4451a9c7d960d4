"""Recognising the activations that the kernels have."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fusedformer.layers.inspection import is_plain
from fusedformer.layers.provenance import is_library_function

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
    "QuickGELUActivation": "quick_gelu",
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
        name = _TRANSFORMERS_MODULES.get(cls.__name__)
        return name if "act" not in activation.__dict__ or _holds(activation, name) else None
    return _MODULES.get(cls)


def _holds(activation: Any, name: str | None) -> bool:
    """transformers' GELUs call the function in their attribute `act`."""
    act = activation.act
    if isinstance(act, MethodType):
        return act.__self__ is activation and is_library_function(act.__func__)
    if isinstance(act, partial) and act.keywords == {"approximate": "tanh"}:
        return name == "gelu_tanh" and activation_name(act.func) == "gelu"
    return activation_name(act) == name
