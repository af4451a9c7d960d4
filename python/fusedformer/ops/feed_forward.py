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
    evenly_spaced,
    floating_shape,
    invalid,
)
from fusedformer.ops.autocast import autocast_lower
from fusedformer.ops.linear import (
    Product,
    check_layer,
    new_output,
    product_gradients,
    sample_layer,
)
from fusedformer.reference import feed_forward as reference
from fusedformer.reference.gradients import Gradients, Tensors


def feed_forward(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str | None = "gelu",
    *,
    up: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`linear2(dropout(activation(linear1(x))))`, with weights laid out as in `nn.Linear`.

    With `up`, the activation is multiplied by `x @ up.T` (GEGLU, SwiGLU).
    """
    op = "feed_forward"
    if torch._C._is_any_autocast_enabled():
        x, w1, b1, w2, b2, up = autocast_lower(x, w1, b1, w2, b2, up)
    width, dtype = floating_shape(op, "x", x, 1)[-1], x.dtype
    hidden = check_layer(op, dtype, width, w1, b1, ("w1", "b1"))
    check_layer(op, dtype, hidden, w2, b2, ("w2", "b2"))
    if up is not None and check_layer(op, dtype, width, up, None, ("up", "")) != hidden:
        raise invalid(op, "up", f"have w1's shape {tuple(w1.shape)}", up)
    check_dropout(op, dropout_p)
    code = activation_code(op, activation)
    return _feed_forward.run(x, w1, b1, w2, b2, up, None, code, dropout_p)[0]


class _FeedForward(Product):
    """Backward keeps the pre-activation (and the gate), and recomputes the hidden values."""

    tensors = ("x", "w1", "b1?", "w2", "b2?", "up?", "seed?")
    options = "int activation, float dropout_p"

    def reference(self, *args: Any) -> Tensors:
        return (reference.feed_forward(*args),)

    def on_torch(self, *args: Any) -> Tensors:
        return (torch_ops.feed_forward(*args[:6], *args[7:]),)

    def sample(self, args: Sequence[Any], backend: str) -> samples.Sample:
        x, w1, b1, w2, b2, up, _, activation, dropout_p = args
        width, hidden = samples.static(x.shape[-1]), samples.narrowed(w1.shape[0])
        p = samples.dropout(dropout_p)
        operands = (
            samples.like(x, 1, samples.ROWS, width),
            *sample_layer(w1, b1, hidden, width),
            *sample_layer(w2, b2, samples.static(w2.shape[0]), hidden),
            samples.like(up, hidden, width),
            samples.seed(p),
        )
        return samples.Sample(operands, (activation, p))

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        x, w1, b1, w2, b2, up, seed, activation, dropout_p = args
        out = new_output(x, w2)
        pre = new_output(x, w1) if training else None
        gate = new_output(x, w1) if training and up is not None else None
        kernels.feed_forward(
            evenly_spaced(x), w1, b1, w2, b2, up, seed, out, pre, gate, activation, dropout_p
        )
        return (out,) if pre is None else (out, pre) if gate is None else (out, pre, gate)

    def backward(
        self, kernels: Any, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        x, w1, _, w2, _, up, seed = saved[:7]
        for_x, for_w1, for_b1, for_w2, for_b2, for_up = needs[:6]
        grad, pre = as_matrix(grads[0]), as_matrix(saved[7])
        gate = None if up is None else saved[8]
        hidden = torch.empty_like(pre) if for_w2 else None
        grad_x = grad_w1 = grad_b1 = grad_up = None
        if for_x or for_w1 or for_b1 or for_up:
            grad_pre = torch.empty_like(pre)
            grad_gate = torch.empty_like(pre) if up is not None and (for_x or for_up) else None
            grad_b1 = pre.new_empty(pre.shape[1]) if for_b1 else None
            kernels.hidden_backward(
                grad, w2, pre, gate, seed, grad_pre, grad_gate, grad_b1, hidden, *options
            )
            terms: Any
            if grad_gate is None:
                terms = [grad_pre], [w1], (for_x, for_w1, False)
            else:
                terms = [grad_pre, grad_gate], [w1, up], (for_x, for_w1, False, for_up, False)
            grad_x, grad_w1, *others = product_gradients(kernels, x, *terms)
            grad_up = others[1] if grad_gate is not None else None
        elif for_w2:
            kernels.activation_forward(pre, gate, seed, hidden, *options)
        source = pre if hidden is None else hidden  # whose values matter only to w2's gradient
        _, grad_w2, grad_b2 = kernels.products_backward(
            source, [grad], [w2], (False, for_w2, for_b2)
        )
        return grad_x, grad_w1, grad_b1, grad_w2, grad_b2, grad_up


_feed_forward = _FeedForward("feed_forward")
