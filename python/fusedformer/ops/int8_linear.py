"""A product with a quantised weight, for inference."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.backends import cpu
from fusedformer.ops.arguments import ACTIVATION_CODES, evenly_spaced, invalid
from fusedformer.ops.autocast import autocast_lower
from fusedformer.ops.int8_packing import unpack
from fusedformer.reference import int8 as reference


class QuantizedError(RuntimeError):
    """Something that a quantised model cannot do."""


def refuse(action: str, *args: Any, **kwargs: Any) -> Any:
    """The other arguments let it stand in for any method."""
    raise QuantizedError(
        f"cannot {action}: ff.quantize has replaced this model's weights by int8, for inference "
        "on a CPU. Load the float model for that."
    )


class Int8Rows(NamedTuple):
    """Some of the outputs of a packed weight."""

    packed: Tensor
    first: int
    outputs: int
    inputs: int

    def unpacked(self) -> reference.Quantized:
        return reference.some_outputs(unpack(self.packed), self.first, self.outputs)


def int8_linear(
    x: Tensor,
    weight: Int8Rows,
    bias: Tensor | None = None,
    activation: str | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) * gate`"""
    if torch.is_grad_enabled():
        run = partial(int8_linear, x, weight, bias, activation, gate)
        return without_backward(run, x, bias, gate)
    if not (x.is_cpu and x.is_floating_point() and x.shape[-1:] == (weight.inputs,)):
        requirement = f"be floating-point, on the CPU and {weight.inputs} wide"
        raise invalid("an int8 product", "its input", requirement, x)
    if torch._C._is_any_autocast_enabled():
        (x,) = autocast_lower(x)
    if x.dtype is torch.float64:
        bias, gate = (None if y is None else y.float() for y in (bias, gate))
        with torch.autocast("cpu", enabled=False):
            return int8_linear(x.float(), weight, bias, activation, gate).double()
    code = ACTIVATION_CODES[activation]
    if backends.forced == "reference":
        return reference.linear(x, weight.unpacked(), bias, code, gate)
    out = x.new_empty(*x.shape[:-1], weight.outputs)
    cpu.int8_linear(evenly_spaced(x), weight.packed, weight.first, bias, code, gate, out)
    return out


def without_backward(run: Callable[[], Any], *inputs: Tensor | None) -> Any:
    """`run()` without gradients. Asking for those of `inputs` through its result is an error."""
    return _NoBackward.apply(run, *inputs)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *inputs: Tensor | None) -> Any:
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        refuse("compute gradients")
