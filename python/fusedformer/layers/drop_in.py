"""What the modules that stand in for torch's share: knowing when torch's own code must run."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar

from torch import Tensor, fx, nn

from fusedformer.layers.inference_only import MayBeQuantized
from fusedformer.layers.inspection import global_observer
from fusedformer.layers.provenance import foreign_code_behind
from fusedformer.ops.tracing import PLAIN_TENSORS, TRACED_TENSORS

_ORDINARY = (*PLAIN_TENSORS, *TRACED_TENSORS)


class DropIn(MayBeQuantized):
    """Mixed in front of the class `stock`."""

    stock: ClassVar[Any]

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot call the kernels, so it gets torch's class, with the same weights."""
        is_ours = type(self).__module__.startswith("fusedformer.")
        return twin_of(self, self.stock) if is_ours else self

    def left_to_torch(self) -> str | None:
        """Why torch's own forward has to run, if it has to."""
        if observer := global_observer():
            return f"{observer} is active"
        foreign = foreign_code_behind(self, self.stock, ("forward",))
        return foreign and f"{foreign} is replaced"


def twin_of(module: nn.Module, cls: Any) -> nn.Module:
    """Scripting swaps children in place, so the lists of layers are copied too."""
    twin = object.__new__(cls)
    children = {
        name: twin_of(child, nn.ModuleList) if type(child) is nn.ModuleList else child
        for name, child in module._modules.items()
    }
    vars(twin).update(vars(module), _modules=children)
    return twin


def instead_of[Function: Callable[..., Any]](stock: Any) -> Callable[[Function], Function]:
    """For a `forward` that gives way to `stock`'s wherever somebody could tell the two apart."""

    def decorate(forward: Any) -> Any:
        @wraps(forward)
        def choose(self: Any, *args: Any, **kwargs: Any) -> Any:
            # A wrapper may still hold this method after `unfuse`.
            is_ours = isinstance(self, DropIn)
            for x in (*args, *kwargs.values()):
                if isinstance(x, Tensor):
                    is_ours = is_ours and type(x) in _ORDINARY and not x.is_nested
                elif isinstance(x, fx.Proxy):
                    return traced_as_leaf(self, x, stock.forward, args, kwargs)
            if is_ours and ("packing" in kwargs or self.left_to_torch() is None):
                return forward(self, *args, **kwargs)
            return stock.forward(self, *args, **kwargs)

        return choose

    return decorate


def traced_as_leaf(
    module: nn.Module, proxy: Any, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """`torch.fx` records a call of one of torch's modules whole, and looks only into the root."""
    if proxy.tracer.root is module:
        return forward(module, *args, **kwargs)
    return proxy.tracer.create_proxy(
        "call_module", proxy.tracer.path_of_module(module), args, kwargs
    )


def leaf_for_fx[Function: Callable[..., Any]](forward: Function) -> Function:
    """For a module that has no counterpart in torch."""

    @wraps(forward)
    def choose(self: nn.Module, x: Tensor, *args: Any) -> Any:
        if isinstance(x, fx.Proxy):
            return traced_as_leaf(self, x, forward, (x, *args), {})
        return forward(self, x, *args)

    return choose  # type: ignore[return-value]
