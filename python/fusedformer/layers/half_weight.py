"""A generating model's vocabulary in float16.

Beside int8 layers it is half or more of what a step reads, and in int8 it would add up to five
times their error. The embedding that shares it reads the same values.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer import backends
from fusedformer.backends import cpu
from fusedformer.layers.packed_weight import FORMAT, PackedWeight, check_format
from fusedformer.ops.int8_linear import without_backward

aten = torch.ops.aten
# Twice what rounding alone can do. More means values beyond float16's range.
_LARGEST_ERROR = 2**-10


class HalfWeight(PackedWeight):
    _half: Tensor

    def __new__(cls, values: Tensor, dtype: torch.dtype) -> "HalfWeight":
        with torch.inference_mode(False):  # or it could not be a view of an ordinary one
            self = Tensor._make_wrapper_subclass(
                cls, values.shape, dtype=dtype, device=values.device
            )
        self._half = values
        return self

    @property
    def packed(self) -> Tensor:
        return self._half

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _load, (FORMAT, self._half, self.dtype)

    def __deepcopy__(self, memo: Any) -> "HalfWeight":
        """Nothing can write to the values, so copies share them."""
        return _load(FORMAT, self._half, self.dtype)

    def with_dtype(self, dtype: torch.dtype) -> "HalfWeight":
        return HalfWeight(self._half, dtype)

    def after(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return HalfWeight(self._half.t(), self.dtype).project(x, bias)

    def dequantize(self) -> Tensor:
        return self._half.to(self.dtype, memory_format=torch.contiguous_format, copy=True)

    def look_up(self, ids: Tensor) -> Tensor:
        return torch.embedding(self._half, ids).to(self.dtype)

    def project(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`F.linear(x, self, bias)`"""
        if torch.is_grad_enabled():
            return without_backward(lambda: self.project(x, bias), x, bias)
        is_usual = x.is_cpu and x.dtype is self.dtype and x.shape[-1:] == self.shape[1:]
        if (
            not is_usual
            or x.dtype is torch.float64
            or torch._C._is_any_autocast_enabled()
            or backends.forced == backends.REFERENCE
        ):
            return F.linear(x, self.dequantize(), bias)
        out = x.new_empty(*x.shape[:-1], len(self._half))
        cpu.mixed_linear(x.contiguous(), self._half, bias, out, None, 0)
        return out


def halved(weight: Tensor) -> HalfWeight | None:
    """None unless float16 can hold it."""
    with torch.inference_mode(False):
        values = weight.detach().to(torch.float16, memory_format=torch.contiguous_format)
    pairs = zip(values.split(4096), weight.split(4096), strict=True)
    is_close = all((a - b).norm() <= _LARGEST_ERROR * b.norm() for a, b in pairs)
    return _load(FORMAT, values, weight.dtype) if is_close else None


def _load(version: int, values: Tensor, dtype: torch.dtype) -> HalfWeight:
    check_format(version)
    return HalfWeight(values.cpu(), dtype).as_parameter()


ForkingPickler.register(HalfWeight, lambda x: x.__reduce_ex__(None))


HalfWeight.own_ops = PackedWeight.own_ops | {
    aten.t.default: lambda weight: HalfWeight(weight.packed.t(), weight.dtype),
    aten.embedding.default: lambda weight, ids, *_: weight.look_up(ids),
}
