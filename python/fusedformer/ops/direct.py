"""The test for a call that nothing traces, transforms or differentiates.

Such a call can go straight to C++ (csrc/bindings/direct.cpp, layers.cpp). This runs on every
call, where microseconds decide whether a tiny input is faster than in eager PyTorch.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled, strided
from torch._C import _is_any_autocast_enabled
from torch.nn import Parameter

from fusedformer import backends
from fusedformer.backends import cpu
from fusedformer.ops import first_use, tracing
from fusedformer.ops.op import OPS

_ROW, _SQUARE, _HEADS, _OFFSETS = (768,), (768, 768), (1, 2, 19, 64), (2,)
_USUAL_CALLS: dict[str, tuple[list[Any], list[Any]]] = {
    "softmax": ([_ROW, _ROW, None], [1.0, False, 0.0]),
    "add_layer_norm": ([_ROW, _ROW, _ROW, _ROW, None], [1e-5, 0.0, False]),
    "add_rms_norm": ([_ROW, _ROW, _ROW, None, None], [1e-5, 0.0, False]),
    "linear": ([_ROW, _SQUARE, _ROW], [1]),
    "feed_forward": ([_ROW, _SQUARE, _ROW, _SQUARE, _ROW, _SQUARE, None], [1, 0.0]),
    "attention": ([_HEADS] * 3 + [None] * 4, [0, 0, None, False, 0.0, -1, -1]),
    "varlen_attention": (
        [(19, 2, 64)] * 3 + [None, _OFFSETS, _OFFSETS, None],
        [19, 19, None, False, 0.0, -1, -1],
    ),
    "rotary": ([(1, 1, 768), (1, 1, 64), (1, 1, 64), (64,)], [1e-6]),
}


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
    if on_cpu and backends.forced is None and backends.ON_CPU[0] == "cpu":
        return cpu
    return native_kernels(op, first.device, first.dtype)


def native_kernels(op: str, device: torch.device, dtype: torch.dtype, trains: bool = False) -> Any:
    """The best backend for a small input, if it is written in C++ and has passed its check."""
    kind = backends.kind_of(dtype, (op, dtype) != ("attention", torch.float32))
    best = backends.candidates(op, device, dtype, kind)[:1]
    if best != ("cuda",):
        return cpu if best == ("cpu",) else None
    use = first_use.Use(op, "cuda", device, dtype, trains, backends.uses_hopper)
    is_sound = backends.forced is not None or first_use.verdicts.get(use)
    if is_sound is None:
        # The caller's arguments are not checked yet, and these kernels need no compiling.
        shapes, options = _USUAL_CALLS[op]
        tensors = [
            x and torch.empty(x, dtype=torch.int32 if x is _OFFSETS else dtype, device="meta")
            for x in shapes
        ]
        is_sound = first_use.is_sound(OPS[op], use, OPS[op].sample([*tensors, *options], "cuda"))
    return backends.kernels("cuda") if is_sound else None
