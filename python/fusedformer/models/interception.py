"""Reaching the attention, norms and products that a module calls as functions.

Only a torch function mode can see those calls, and it adds microseconds to every other torch call
too. So one is entered just for the forward of a small module whose code names such a function, and
only for an input that is large enough to pay for it.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from fusedformer import backends
from fusedformer.backends.cpu import extension
from fusedformer.layers.provenance import names_in
from fusedformer.models import functions
from fusedformer.models.fused_module import FusedAlone
from fusedformer.ops import tracing

_REPLACED: dict[Any, Callable[..., Tensor | None]] = {
    torch._C._nn.linear: functions.linear,
    torch._C._nn.scaled_dot_product_attention: functions.scaled_dot_product_attention,
    F.layer_norm: functions.layer_norm,
    F.rms_norm: functions.rms_norm,
}
# transformers and diffusers reach SDPA through the last two.
_NAMES = frozenset(
    {*(x.__name__ for x in _REPLACED.values()), "ALL_ATTENTION_FUNCTIONS", "dispatch_attention_fn"}
)
# An attention with an adapter on each projection has about so many.
_MOST_MODULES = 64
_LEAST_ELEMENTS = 1 << 16
# Under a mode, a function of `F` calls whatever has its name. A patch of it would so run twice.
_UNPATCHED = [len(vars(F)), *vars(F).values()]


class _Interceptor(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._autograd = _autograd_state()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        ours = _REPLACED.get(func)
        # A checkpoint inside the module recomputes without this mode, and must find the same ops.
        if ours is not None and _autograd_state() == self._autograd:
            out = ours(*args, **kwargs)
            if out is not None:
                return out
        return func(*args, **kwargs)


def _autograd_state() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), _top_saved_tensors_default_hooks(True)


def outside_interception(function: Callable[[Any], Any], x: Any) -> Any:
    """`function(x)`, which calls our kernels by itself."""
    if (
        torch.compiler.is_dynamo_compiling()
        or not torch._C._is_torch_function_mode_enabled()
        or type(_get_current_function_mode()) is not _Interceptor
    ):
        return function(x)
    with _pop_mode_temporarily():
        return function(x)


class FusedCaller(FusedAlone):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()), None)
        # On a GPU, dense attention and bare products are torch's anyway.
        if (
            type(x) is Tensor
            and tracing.active() is None
            and (
                x.numel() >= _LEAST_ELEMENTS and x.is_cpu
                if backends.forced is None
                else backends.forced != backends.TORCH
            )
            and extension.holds_values([vars(F)], _UNPATCHED, False)
        ):
            with _Interceptor():
                return self.original.forward(self, *args, **kwargs)
        return self.original.forward(self, *args, **kwargs)


def calls_replaced_function(module: nn.Module) -> bool:
    cls = type(module)
    if cls.__module__.startswith("torch.") or len(list(module.modules())) > _MOST_MODULES:
        return False
    # diffusers keeps an attention's code in its processor.
    processor = getattr(module, "processor", None)
    entries = [cls.forward, *([type(processor).__call__] if callable(processor) else [])]
    return not _NAMES.isdisjoint(_names_reached(entries, cls) - module._modules.keys())


def _names_reached(entries: list[Any], cls: type) -> set[str]:
    """By these functions, and by the methods and neighbouring functions that they name."""
    names: set[str] = set()
    seen: set[Any] = set()
    while entries:
        function = inspect.unwrap(entries.pop())
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        found = set(names_in(function.__code__))
        names |= found
        entries += (getattr(cls, name, None) for name in found if not hasattr(nn.Module, name))
        beside = map(function.__globals__.get, found)
        entries += (
            x for x in beside if isinstance(x, FunctionType) and x.__module__ == function.__module__
        )
    return names
