"""A product's weight in int8."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.packed_weight import FORMAT, PackedWeight, check_format
from fusedformer.ops.int8_linear import Int8Rows, int8_linear
from fusedformer.ops.int8_packing import pack
from fusedformer.reference.int8 import Quantized, dequantize

aten = torch.ops.aten


class Int8Weight(PackedWeight):
    rows: Int8Rows
    is_transposed: bool  # its shape is (inputs, outputs)

    def __new__(cls, rows: Int8Rows, is_transposed: bool, dtype: torch.dtype) -> "Int8Weight":
        shape = (rows.inputs, rows.outputs) if is_transposed else (rows.outputs, rows.inputs)
        with torch.inference_mode(False):  # or it could not be a view of an ordinary one
            self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=rows.packed.device)
        self.rows, self.is_transposed = rows, is_transposed
        return self

    @property
    def packed(self) -> Tensor:
        return self.rows.packed

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A `Quantized`'s fields depend on no kernel's layout.
        return _load, (FORMAT, self.is_transposed, self.dtype, *self.rows.unpacked())

    def __deepcopy__(self, memo: Any) -> "Int8Weight":
        """Nothing can write to the bytes, so copies share them."""
        return _parameter(self.rows, self.is_transposed, self.dtype)

    def with_dtype(self, dtype: torch.dtype) -> "Int8Weight":
        return Int8Weight(self.rows, self.is_transposed, dtype)

    def after(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        return int8_linear(x, self.rows, bias) if self.is_transposed else None

    def dequantize(self) -> Tensor:
        values = dequantize(self.rows.unpacked()).to(self.dtype)
        return (values.t() if self.is_transposed else values).contiguous()


def parameter_from(weight: Quantized, is_transposed: bool, dtype: torch.dtype) -> Int8Weight:
    with torch.inference_mode(False):
        rows = Int8Rows(pack(weight), 0, len(weight.values), weight.inputs)
    return _parameter(rows, is_transposed, dtype)


def _parameter(rows: Int8Rows, is_transposed: bool, dtype: torch.dtype) -> Int8Weight:
    return Int8Weight(rows, is_transposed, dtype).as_parameter()


# Another process shares the packed bytes. Unpacked ones would be freed before it has opened them.
ForkingPickler.register(Int8Weight, lambda x: (_parameter, (x.rows, x.is_transposed, x.dtype)))


def _load(version: int, *fields: Any) -> Int8Weight:
    check_format(version)
    is_transposed, dtype, inputs, *tensors = fields
    return parameter_from(Quantized(inputs, *(x.cpu() for x in tensors)), is_transposed, dtype)


def _permute(weight: Int8Weight, order: list[int]) -> Tensor:
    return Int8Weight(weight.rows, weight.is_transposed != (order[0] % 2 == 1), weight.dtype)


def _slice(weight: Int8Weight, dim: int = 0, *bounds: Any) -> Tensor | None:
    rows = weight.rows
    kept = range(rows.outputs)[slice(*(*bounds, None, None)[: max(2, len(bounds))])]
    if dim % 2 != weight.is_transposed or kept.step != 1 or not kept:
        return None
    rows = rows._replace(first=rows.first + kept.start, outputs=len(kept))
    return Int8Weight(rows, weight.is_transposed, weight.dtype)


def _split(weight: Int8Weight, sizes: int | list[int], dim: int = 0) -> list[Any] | None:
    parts = torch.arange(weight.shape[dim], device="cpu").split(sizes)
    found = [_slice(weight, dim, int(x[0]), int(x[-1]) + 1) if len(x) else None for x in parts]
    return None if any(x is None for x in found) else found


Int8Weight.own_ops = PackedWeight.own_ops | {
    aten.t.default: lambda weight: _permute(weight, [1, 0]),
    aten.transpose.int: lambda weight, a, b: _permute(weight, [a - b]),
    aten.permute.default: _permute,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
}
