from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.ops import samples
from fusedformer.ops.arguments import (
    activation_code,
    as_matrix,
    dense_like,
    evenly_spaced,
    floating_shape,
    invalid,
)
from fusedformer.ops.autocast import autocast_lower
from fusedformer.ops.direct import direct_kernels
from fusedformer.ops.op import Op
from fusedformer.reference import linear as reference
from fusedformer.reference.gradients import Gradients, Tensors


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """`activation(x @ weight.T + bias)`, finished before the product leaves the cache.

    `activation` is "gelu" (erf), "gelu_tanh", "quick_gelu", "relu", "silu", "tanh", "sigmoid" or
    None. `weight` is read where it lies, also as a transposed view.
    """
    code = activation_code("linear", activation)
    kernels = weight is not None and direct_kernels("linear", x, weight, bias)
    if kernels and (out := kernels.linear_direct(x, weight, bias, code)) is not None:
        return out
    if torch._C._is_any_autocast_enabled():
        x, weight, bias = autocast_lower(x, weight, bias)
    width = floating_shape("linear", "x", x, 1)[-1]
    check_layer("linear", x.dtype, width, weight, bias)
    return _linear.run(x, weight, bias, code)[0]


def check_layer(
    op: str,
    dtype: torch.dtype,
    inputs: int,
    weight: Tensor,
    bias: Tensor | None,
    names: tuple[str, str] = ("weight", "bias"),
) -> int:
    """Checks one weight and its bias, and returns the number of outputs."""
    if not (
        isinstance(weight, Tensor)
        and weight.dtype == dtype
        and len(shape := weight.shape) == 2
        and shape[1] == inputs
    ):
        raise invalid(op, names[0], f"be a {dtype} matrix with {inputs} columns", weight)
    if bias is not None and not (
        isinstance(bias, Tensor) and bias.dtype == dtype and bias.shape == (shape[0],)
    ):
        raise invalid(op, names[1], f"be a vector of {shape[0]} {dtype} values", bias)
    return shape[0]


def new_output(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def product_gradients(kernels: Any, x: Tensor, *terms: Any) -> Gradients:
    """A backend's `products_backward`, for an `x` of any layout."""
    if x.is_contiguous():
        return kernels.products_backward(x, *terms)
    grad_x, *others = kernels.products_backward(as_matrix(x), *terms)
    return None if grad_x is None else grad_x.view(x.shape), *others


class Product(Op):
    """An op whose second argument is the weight of a product with its first."""

    def is_small(self, args: Sequence[Any]) -> bool:
        x, weight = args[:2]
        # A GPU multiplies about 1,024 times in the time that it reads one element.
        is_brief = x.numel() * len(weight) <= 1024 * backends.SMALL
        return bool(is_brief and x.numel() <= backends.SMALL_ROWS * x.shape[-1])


def sample_layer(weight: Tensor | None, bias: Tensor | None, outputs: int, inputs: int) -> Any:
    return samples.like(weight, outputs, inputs), samples.like(bias, outputs)


class _Linear(Product):
    tensors = ("x", "weight", "bias?")
    options = "int activation"

    def reference(self, *args: Any) -> Tensors:
        return (reference.linear(*args),)

    def on_torch(self, *args: Any) -> Tensors:
        return (reference.linear(*args),)

    def sample(self, args: Sequence[Any], backend: str) -> samples.Sample:
        x, weight, bias, activation = args
        width = samples.static(x.shape[-1])
        layer = sample_layer(weight, bias, samples.narrowed(weight.shape[0]), width)
        # Without an activation CUDA would leave so many rows to cuBLAS.
        options = (activation or int(backend == "cuda"),)
        return samples.Sample((samples.like(x, 1, samples.ROWS, width), *layer), options)

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        x, weight, bias, activation = args
        out = new_output(x, weight)
        pre = torch.empty_like(out) if training and activation else None
        kernels.linear(evenly_spaced(x), weight, bias, out, pre, activation)
        return (out,) if pre is None else (out, pre)

    def backward(
        self, kernels: Any, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        x, weight, grad = saved[0], saved[1], evenly_spaced(grads[0])
        (activation,) = options
        if not activation:
            return product_gradients(kernels, x, [grad], [weight], needs)
        grad_pre = dense_like(grad)
        grad_bias = grad.new_empty(grad.shape[-1]) if needs[2] else None
        kernels.activation_backward(
            as_matrix(grad),
            saved[3],
            None,
            None,
            as_matrix(grad_pre),
            None,
            grad_bias,
            None,
            activation,
            0.0,
        )
        found = product_gradients(kernels, x, [grad_pre], [weight], (*needs[:2], False))
        return *found[:2], grad_bias


_linear = _Linear("linear")
