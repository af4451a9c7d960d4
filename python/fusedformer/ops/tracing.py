"""Which tracers, modes and transforms are active, and what they leave us free to do.

Every shortcut asks here: calling C++ directly, using a kernel at all, packing a batch, replaying a
graph, and replacing a module's code. A mode that is not listed gets the most cautious answer.
"""

from typing import NamedTuple

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

PLAIN_TENSORS = (torch.Tensor, Parameter)
TRACED_TENSORS = (FakeTensor, FunctionalTensor)

# Modes are known by the Python module that defines them.
_DEFAULT_DEVICE = "torch.utils._device"
_OUR_OWN = "fusedformer.models.interception"
_SELECTIVE_CHECKPOINTING = "torch.utils.checkpoint"
_FLOP_COUNTER = "torch.utils.flop_counter"
_GRAPH_BUILDERS = (
    "torch._export.non_strict_utils",
    "torch._subclasses.fake_tensor",
    "torch._subclasses.functional_tensor",
    "torch.export._safeguard",
    "torch.fx.experimental.proxy_tensor",
)


class Tracing(NamedTuple):
    # Kernels must be called as registered ops, which a graph or a dispatch mode can see.
    records_ops: bool
    # Shapes may not depend on a tensor's values.
    hides_values: bool
    # What understands only PyTorch's own operations, so that ops must run their reference.
    needs_plain_ops: str | None
    # What may look for the calls that a module's own code makes, so that this code must run.
    observer: str | None


def active() -> Tracing | None:
    """None in plain eager execution. This runs on every call, where microseconds count."""
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return _describe()
    return None


def _describe() -> Tracing | None:
    compiling = torch.compiler.is_compiling()
    records_ops = hides_values = compiling
    needs_plain_ops = observer = None
    for index in range(torch._C._len_torch_function_stack()):
        cls = type(torch._C._get_function_stack_at(index))
        if cls.__module__ not in (_DEFAULT_DEVICE, _OUR_OWN, *_GRAPH_BUILDERS):
            needs_plain_ops = observer = f"the function mode {cls.__name__}"
    for mode in () if is_dynamo_compiling() else _get_current_dispatch_mode_stack():
        records_ops, source = True, type(mode).__module__
        if source in _GRAPH_BUILDERS:
            hides_values = True
        elif source != _SELECTIVE_CHECKPOINTING:
            observer = f"the dispatch mode {type(mode).__name__}"
            needs_plain_ops = observer if source == _FLOP_COUNTER else needs_plain_ops
    transform = _transform(compiling)
    if not (records_ops or transform or observer):
        return None
    hides_values = hides_values or bool(transform or observer)
    return Tracing(records_ops, hides_values, transform or needs_plain_ops, observer)


def _transform(compiling: bool) -> str | None:
    if _are_functorch_transforms_active():
        return "torch.func transforms"
    if forward_ad._current_level >= 0:
        return "forward-mode gradients"
    if compiling:
        return "ONNX export" if torch.onnx.is_in_onnx_export() else None
    return "torch.jit.trace" if _is_tracing() else None
