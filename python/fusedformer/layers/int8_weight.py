"""What stands in a module's `weight` after `quantize`.

It keeps the float weight's shape and dtype, which models read. Our layers take its packed bytes.
For any other code, a product with it runs in int8, reading it gives the values that it stands for,
and writing to it is an error.
"""

from contextlib import nullcontext
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fusedformer.ops.int8_linear import Int8Rows, int8_linear, refuse
from fusedformer.ops.int8_packing import pack
from fusedformer.reference.int8 import Quantized, dequantize

aten = torch.ops.aten

# Of pickles. They hold a `Quantized`'s fields, and so depend on no kernel's layout.
FORMAT = 2


class Int8Weight(Tensor):
    rows: Int8Rows
    is_transposed: bool  # its shape is (inputs, outputs)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, rows: Int8Rows, is_transposed: bool, dtype: torch.dtype) -> "Int8Weight":
        shape = (rows.inputs, rows.outputs) if is_transposed else (rows.outputs, rows.inputs)
        with torch.inference_mode(False):  # or it could not be a view of an ordinary one
            self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=rows.packed.device)
        self.rows, self.is_transposed = rows, is_transposed
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _load, (FORMAT, self.is_transposed, self.dtype, *self.rows.unpacked())

    def __deepcopy__(self, memo: Any) -> "Int8Weight":
        """Nothing can write to the bytes, so copies share them."""
        return _parameter(self.rows, self.is_transposed, self.dtype)

    def __setitem__(self, *args: Any) -> None:
        refuse("change a weight")

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Checked here, before torch looks for the device."""
        is_like_tensor = bool(args) and isinstance(args[0], Tensor)
        options = {name: x for name, x in kwargs.items() if name != "copy"}
        device = args[0].device if is_like_tensor else torch._C._nn._parse_to(*args, **options)[0]
        if device is not None and device.type != "cpu":
            refuse(f"move to {device}")
        return super().to(*args, **kwargs)

    def cuda(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.to("cuda")

    def share_memory_(self) -> "Int8Weight":
        self.rows.packed.share_memory_()
        return self

    def dequantize(self) -> Tensor:
        values = dequantize(self.rows.unpacked()).to(self.dtype)
        return (values.t() if self.is_transposed else values).contiguous()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        names = (parameter.name for parameter in op._schema.arguments)
        given = dict(zip(names, args, strict=False), **kwargs)
        for parameter in op._schema.arguments:
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                tree_map_only(cls, lambda _: refuse("change a weight"), given.get(parameter.name))
        # In inference mode, `linear` and `matmul` arrive whole.
        if (out := op.decompose(*args, **kwargs)) is not NotImplemented:
            return out
        if op in _IN_INT8 and (out := _IN_INT8[op](*args, **kwargs)) is not None:
            return out
        with torch.inference_mode(False) if op.is_view else nullcontext():
            args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
            return op(*args, **kwargs)


def parameter_from(weight: Quantized, is_transposed: bool, dtype: torch.dtype) -> Int8Weight:
    with torch.inference_mode(False):
        rows = Int8Rows(pack(weight), 0, len(weight.values), weight.inputs)
    return _parameter(rows, is_transposed, dtype)


def _parameter(rows: Int8Rows, is_transposed: bool, dtype: torch.dtype) -> Int8Weight:
    weight = Int8Weight(rows, is_transposed, dtype)
    vars(weight)["_is_param"] = True  # as `nn.Parameter` marks a subclass
    return weight


# Another process shares the packed bytes. Unpacked ones would be freed before it has opened them.
ForkingPickler.register(Int8Weight, lambda x: (_parameter, (x.rows, x.is_transposed, x.dtype)))


def _load(version: int, *fields: Any) -> Int8Weight:
    if version != FORMAT:
        raise RuntimeError(
            f"this model's int8 weights have format {version}, and this fusedformer reads only "
            f"format {FORMAT}: upgrade fusedformer"
        )
    is_transposed, dtype, inputs, *tensors = fields
    return parameter_from(Quantized(inputs, *(x.cpu() for x in tensors)), is_transposed, dtype)


def _alias(weight: Int8Weight, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    if (device := options.get("device")) is not None and device.type != "cpu":
        refuse(f"move to {device}")
    dtype = dtype or weight.dtype
    return Int8Weight(weight.rows, weight.is_transposed, dtype) if dtype.is_floating_point else None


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


def _addmm(bias: Any, x: Tensor, weight: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    is_usual = beta == alpha == 1 and (bias is None or bias.shape == weight.shape[1:])
    if is_usual and type(weight) is Int8Weight and weight.is_transposed and type(x) is Tensor:
        with torch.no_grad():
            return int8_linear(x, weight.rows, bias)
    return None


_IN_INT8: dict[Any, Any] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten._to_copy.default: _alias,
    aten.t.default: lambda weight: _permute(weight, [1, 0]),
    aten.transpose.int: lambda weight, a, b: _permute(weight, [a - b]),
    aten.permute.default: _permute,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.mm.default: lambda x, weight: _addmm(None, x, weight),
    aten.addmm.default: _addmm,
}
