"""The test for a call that nothing traces, transforms or differentiates.

Such a call can go straight to C++ (csrc/bindings/direct.cpp, encoder_layer.cpp). This runs on every
call, where microseconds decide whether a tiny input is faster than in eager PyTorch.
"""

from typing import Any

from torch import Tensor, is_grad_enabled, strided
from torch._C import _is_any_autocast_enabled
from torch.nn import Parameter

from fusedformer import backends
from fusedformer.backends import cpu
from fusedformer.ops import tracing


def direct_kernels(op: str, first: Any, *others: Any) -> Any:
    """For plain inference on a backend written in C++, that backend. `others` may hold None."""
    if tracing.active() or type(first) is not Tensor or _is_any_autocast_enabled():
        return None
    on_cpu, records = first.is_cpu, is_grad_enabled()
    if (records and first.requires_grad) or first.layout is not strided or first.is_nested:
        return None
    for x in others:
        if x is not None and (
            (type(x) is not Parameter and type(x) is not Tensor)
            or (records and x.requires_grad)
            or not (x.is_cpu if on_cpu else x.is_cuda)
            or x.layout is not strided
        ):
            return None
    if on_cpu and backends.forced is None:
        return cpu
    return backends.native_kernels(op, first.device, first.dtype, backends.forced)
