"""What stands in a module's `weight` after `quantize`.

It keeps the float weight's shape and dtype, which models read. Our layers take its packed bytes.
For any other code, a product with it runs on those too, reading it gives the values that it stands
for, and writing to it is an error.
"""

from collections.abc import Callable
from contextlib import nullcontext
from operator import methodcaller
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fusedformer.ops.int8_linear import refuse

aten = torch.ops.aten
FORMAT = 2  # of pickles


def check_format(version: int) -> None:
    if version != FORMAT:
        raise RuntimeError(
            f"this model's int8 weights have format {version}, and this fusedformer reads only "
            f"format {FORMAT}: upgrade fusedformer"
        )


def check_device(device: torch.device | None) -> None:
    if device is not None and device.type != "cpu":
        refuse(f"move to {device}")


class PackedWeight(Tensor):
    # The operators that it serves without being dequantised. Each may decline, with None.
    own_ops: ClassVar[dict[Any, Callable[..., Any]]]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"

    @property
    def packed(self) -> Tensor:
        """What the kernels read."""
        raise NotImplementedError

    def with_dtype(self, dtype: torch.dtype) -> "PackedWeight":
        """Another tensor on the same bytes."""
        raise NotImplementedError

    def after(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """`x @ self + bias`, if a kernel can."""
        raise NotImplementedError

    def as_parameter(self) -> Self:
        vars(self)["_is_param"] = True  # as `nn.Parameter` marks a subclass
        return self

    def __setitem__(self, *args: Any) -> None:
        refuse("change a weight")

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Checked here, before torch looks for the device."""
        is_like_tensor = bool(args) and isinstance(args[0], Tensor)
        options = {name: x for name, x in kwargs.items() if name != "copy"}
        device = args[0].device if is_like_tensor else torch._C._nn._parse_to(*args, **options)[0]
        check_device(device)
        return super().to(*args, **kwargs)

    def cuda(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.to("cuda")

    def share_memory_(self) -> Self:
        self.packed.share_memory_()
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        names = (parameter.name for parameter in op._schema.arguments)
        given = dict(zip(names, args, strict=False), **kwargs)
        for parameter in op._schema.arguments:
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                tree_map_only(
                    PackedWeight, lambda _: refuse("change a weight"), given.get(parameter.name)
                )
        # In inference mode, `linear` and `matmul` arrive whole.
        if (out := op.decompose(*args, **kwargs)) is not NotImplemented:
            return out
        if op in cls.own_ops and (out := cls.own_ops[op](*args, **kwargs)) is not None:
            return out
        with torch.inference_mode(False) if op.is_view else nullcontext():
            args, kwargs = tree_map_only(PackedWeight, methodcaller("dequantize"), (args, kwargs))
            return op(*args, **kwargs)


def _alias(weight: PackedWeight, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    check_device(options.get("device"))
    dtype = dtype or weight.dtype
    return weight.with_dtype(dtype) if dtype.is_floating_point else None


def _addmm(bias: Any, x: Tensor, weight: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    is_usual = beta == alpha == 1 and (bias is None or bias.shape == weight.shape[1:])
    if is_usual and isinstance(weight, PackedWeight) and type(x) is Tensor:
        with torch.no_grad():
            return weight.after(x, bias)
    return None


PackedWeight.own_ops = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten._to_copy.default: _alias,
    aten.mm.default: lambda x, weight: _addmm(None, x, weight),
    aten.addmm.default: _addmm,
}
