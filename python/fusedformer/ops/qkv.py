from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.ops import samples
from fusedformer.ops.arguments import evenly_spaced, floating_shape
from fusedformer.ops.autocast import autocast_lower
from fusedformer.ops.linear import (
    Product,
    check_layer,
    new_output,
    product_gradients,
    sample_layer,
)
from fusedformer.reference.gradients import Gradients, Tensors
from fusedformer.reference.linear import linear as reference_linear


def qkv(x: Tensor, *parameters: Any) -> Sequence[Tensor]:
    """Three projections of `x` in one call. `parameters` are each one's weight and bias in turn.

    The weights stay separate tensors, because checkpoint writers drop views of one buffer.
    """
    if torch._C._is_any_autocast_enabled():
        x, *parameters = autocast_lower(x, *parameters)  # type: ignore[assignment]
    width, dtype = floating_shape("qkv", "x", x, 1)[-1], x.dtype
    for index in (0, 2, 4):
        check_layer("qkv", dtype, width, parameters[index], parameters[index + 1])
    return _qkv.run(x, *parameters)


class _Qkv(Product):
    tensors = ("x", "wq", "bq?", "wk", "bk?", "wv", "bv?")
    options = ""
    outputs = differentiable = 3

    def reference(self, *args: Any) -> Tensors:
        return tuple(reference_linear(args[0], args[index], args[index + 1]) for index in (1, 3, 5))

    on_torch = reference

    def sample(self, args: Sequence[Any], backend: str) -> samples.Sample:
        width = samples.static(args[0].shape[-1])
        operands = [samples.like(args[0], 1, samples.ROWS, width)]
        for weight, bias in zip(args[1::2], args[2::2], strict=True):
            operands += sample_layer(weight, bias, samples.narrowed(weight.shape[0], 128), width)
        return samples.Sample(tuple(operands), ())

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        x = args[0]
        results = new_output(x, args[1]), new_output(x, args[3]), new_output(x, args[5])
        kernels.qkv(evenly_spaced(x), *args[1:], *results)
        return results

    def backward(
        self, kernels: Any, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        x, weights = saved[0], saved[1::2]
        grads = [
            new_output(x, weight).zero_() if grad is None else evenly_spaced(grad)
            for grad, weight in zip(grads, weights, strict=True)
        ]
        return product_gradients(kernels, x, grads, weights, needs)


_qkv = _Qkv("qkv")
