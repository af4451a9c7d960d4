"""The `kernels` package, through which transformers gives modules a GPU kernel's forward.

It does so by default. Those that compute what the module does count as the module's own code.
"""

import inspect
from types import MethodType
from typing import Any

from torch import nn

# The end of a class's name -> the repository of its kernel, and the kernel's class.
_KNOWN = {
    "QuickGELUActivation": ("activation", "QuickGELU"),
    "NewGELUActivation": ("activation", "NewGELU"),
    "GELUActivation": ("activation", "Gelu"),
    "GELUTanh": ("activation", "GeluTanh"),
    "SiLUActivation": ("activation", "Silu"),
    "RMSNorm": ("liger-kernels", "LigerRMSNorm"),
    "Func": ("rotary", ""),
}


def has_known_kernel(module: Any) -> bool:
    """Whether the instance's `forward` is one of them."""
    state = module.__dict__
    forward = state.get("forward")
    if not isinstance(forward, MethodType) or not hasattr(forward.__func__, "__code__"):
        return False
    # Older versions of `kernels` do not note the repository, which the path in the cache names.
    origin = getattr(state.get("_kernel_repo"), "_repo_id", None)
    origin = origin or forward.__func__.__code__.co_filename.replace("--", "/")
    for ending, (repository, layer) in _KNOWN.items():
        if type(module).__name__.endswith(ending):
            is_layer = forward.__qualname__.endswith(f"{layer}.forward")
            return is_layer and f"kernels-community/{repository}" in origin
    return False


def functions_of(module: Any) -> list[nn.Module]:
    """What stands for a function such as `apply_rotary_pos_emb` while this module runs."""
    return list(module.__dict__.get("_kernel_funcs", {}).values())


def function_inside(value: Any) -> Any:
    """The function that `kernels` has made a module of, or else `value`."""
    if not (isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name")):
        return value
    return inspect.getclosurevars(type(value).forward).nonlocals.get("func", value)
