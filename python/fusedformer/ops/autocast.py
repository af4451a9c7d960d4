"""Casting as autocast does for torch's own operators, each weight once in a region."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from fusedformer.ops import tracing


def autocast_lower(*tensors: Any) -> list[Any]:
    """Casts as autocast does for torch's matrix products."""
    keeps_casts = tracing.active() is None and torch.is_autocast_cache_enabled()
    return [_lowered(x, keeps_casts) if autocasts(x) else x for x in tensors]


def autocast_wider(x: Any) -> Any:
    """Casts as autocast does for torch's softmax and norms, which on a CPU it leaves alone."""
    return x.float() if autocasts(x) and not x.is_cpu else x


def autocasts(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.is_floating_point()
        and x.dtype != torch.float64
        and not x.is_meta
        and torch.is_autocast_enabled(x.device.type)
    )


def _lowered(x: Tensor, keeps_casts: bool) -> Tensor:
    dtype = torch.get_autocast_dtype(x.device.type)
    if not keeps_casts:
        return x.to(dtype)
    # GPT-2's weights arrive transposed, and MultiheadAttention's in slices.
    weight = x if x._base is None else x._base
    records = torch.is_grad_enabled()
    if not _is_trainable_weight(weight) or (records and weight is not x and x.grad_fn is None):
        return x.to(dtype)
    casts, key = _region().casts, (id(weight), dtype, records, torch.is_inference_mode_enabled())
    state = weight._version, weight.data_ptr()
    kept = casts.get(key)
    if kept is None or kept[0]() is not weight or kept[1] != state:
        kept = casts[key] = weakref.ref(weight), state, weight.to(dtype)
    if weight is x:
        return kept[2]
    return kept[2].as_strided(x.shape, x.stride(), x.storage_offset() - weight.storage_offset())


def _is_trainable_weight(x: Tensor) -> bool:
    """The tensors whose casts autocast keeps."""
    return (
        x.requires_grad
        and x.is_leaf
        and x.dtype is torch.float32
        and type(x) in tracing.PLAIN_TENSORS
        and x.layout is torch.strided
        and x.is_contiguous()
        and not x.is_inference()
    )


class _Region(Tensor):
    """Our casts in one autocast region.

    Python can neither read autocast's cache nor hear that a region ends. So autocast is given one
    of these to cast, and the result, which its cache alone keeps alive, holds our casts.
    """

    casts: dict[Any, Any]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, dtype: torch.dtype) -> "_Region":
        return Tensor._make_wrapper_subclass(cls, (1, 1), dtype=dtype, device=torch.device("cpu"))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = cls(torch.bfloat16)
        if op is torch.ops.aten._to_copy.default:
            result.casts = {}
            _current.region = weakref.ref(result)
        return result


_current = threading.local()


def _region() -> _Region:
    region = _current.region() if hasattr(_current, "region") else None
    if region is None:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            token = _Region(torch.float32).requires_grad_()
            torch.mm(token, token)
            region = _current.region()
    return region
