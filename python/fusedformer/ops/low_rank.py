from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.backends import torch_ops
from fusedformer.ops import samples
from fusedformer.ops.arguments import (
    activation_code,
    as_matrix,
    check_dropout,
    dense_like,
    floating_shape,
    invalid,
)
from fusedformer.ops.autocast import autocast_lower
from fusedformer.ops.linear import Product, check_layer, new_output, sample_layer
from fusedformer.reference import low_rank as reference
from fusedformer.reference.gradients import Gradients, Tensors


def low_rank_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    scaling: float,
    dropout_p: float = 0.0,
    activation: str | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """LoRA's `linear(h, weight, bias) + scaling * dropout(h) @ down.T @ up.T`, where
    `h = activation(x) * gate`."""
    op = "low_rank_linear"
    if torch._C._is_any_autocast_enabled():
        x, weight, bias, down, up, gate = autocast_lower(x, weight, bias, down, up, gate)
    width, dtype = floating_shape(op, "x", x, 1)[-1], x.dtype
    outputs = check_layer(op, dtype, width, weight, bias)
    rank = check_layer(op, dtype, width, down, None, ("down", ""))
    if check_layer(op, dtype, rank, up, None, ("up", "")) != outputs:
        raise invalid(op, "up", f"have {outputs} rows", up)
    if gate is not None and (gate.shape != x.shape or gate.dtype != dtype):
        raise invalid(op, "gate", f"have x's shape {tuple(x.shape)} and dtype", gate)
    check_dropout(op, dropout_p)
    options = activation_code(op, activation), scaling, dropout_p
    return _low_rank.run(x, weight, bias, down, up, gate, None, *options)[0]


def _elementwise(
    kernels: Any, x: Tensor, gate: Any, seed: Any, activation: int, p: float
) -> Tensor:
    if gate is None and seed is None and not activation:
        return x
    kernels.activation_forward(x, gate, seed, out := dense_like(x), activation, p)
    return out


def _matrices(x: Tensor, gate: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return as_matrix(x), None if gate is None else as_matrix(gate)


class _LowRankLinear(Product):
    """Backward keeps the inputs and the rank's few values, and recomputes `h` and its dropout."""

    tensors = ("x", "weight", "bias?", "down", "up", "gate?", "seed?")
    options = "int activation, float scaling, float dropout_p"

    def reference(self, *args: Any) -> Tensors:
        return (reference.low_rank_linear(*args),)

    def on_torch(self, *args: Any) -> Tensors:
        return (torch_ops.low_rank_linear(*args[:6], *args[7:]),)

    def table_entry(self, args: Sequence[Any], is_traced: bool = False) -> tuple[str, str]:
        return "linear", super().table_entry(args, is_traced)[1]

    def sample(self, args: Sequence[Any], backend: str) -> samples.Sample:
        x, weight, bias, down, up, gate, _, activation, _, dropout_p = args
        width, outputs = samples.static(x.shape[-1]), samples.narrowed(weight.shape[0])
        rank, p = samples.static(down.shape[0]), samples.dropout(dropout_p)
        operands = (
            samples.like(x, 1, samples.ROWS, width),
            *sample_layer(weight, bias, outputs, width),
            samples.like(down, rank, width),
            samples.like(up, outputs, rank),
            samples.like(gate, 1, samples.ROWS, width),
            samples.seed(p),
        )
        return samples.Sample(operands, (activation, 2.0, p))

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        x, weight, bias, down, up, gate, seed, activation, scaling, dropout_p = args
        hidden = _elementwise(kernels, *_matrices(x, gate), None, activation, 0.0)
        out, low = new_output(x, weight), new_output(hidden, down)
        dropped = _elementwise(kernels, hidden, None, seed, 0, dropout_p)
        kernels.linear(dropped, down, None, low, None, 0)
        kernels.linear(hidden, weight, bias, out, None, 0)
        kernels.add_product(low.mul_(scaling), up.t(), as_matrix(out))
        return (out, low) if training else (out,)

    def backward(
        self, kernels: Any, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        (x, weight, _, down, up, gate, seed, low), (activation, scaling, dropout_p) = saved, options
        for_x, for_weight, for_bias, for_down, for_up, for_gate = needs[:6]
        grad, (pre, gates) = as_matrix(grads[0]), _matrices(x, gate)
        grad_low, grad_up, _ = kernels.products_backward(low, [grad], [up], (True, for_up, False))
        grad_low *= scaling
        hidden = _elementwise(kernels, pre, gates, None, activation, 0.0)
        of_base = [None, None]
        if for_weight or for_bias:
            _, *of_base = kernels.products_backward(
                hidden, [grad], [weight], (False, for_weight, for_bias)
            )
        hidden = _elementwise(kernels, hidden, None, seed, 0, dropout_p)
        grad_x, grad_down, _ = kernels.products_backward(
            hidden, [grad_low], [down], (for_x or for_gate, for_down, False)
        )
        del hidden
        grad_gate = dense_like(gate) if for_gate else None
        if grad_x is not None:
            if seed is not None:
                kernels.activation_forward(grad_x, None, seed, grad_x, 0, dropout_p)
            kernels.add_product(grad, weight, grad_x)
            if activation or gate is not None:
                results = *_matrices(grad_x, grad_gate), None, None
                kernels.activation_backward(grad_x, pre, gates, None, *results, activation, 0.0)
        return grad_x.view(x.shape) if for_x else None, *of_base, grad_down, grad_up, grad_gate


_low_rank = _LowRankLinear("low_rank_linear")
