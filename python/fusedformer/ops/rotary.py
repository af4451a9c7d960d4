from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.backends import torch_ops
from fusedformer.ops import samples
from fusedformer.ops.arguments import dense_like, evenly_spaced, floating_shape, invalid
from fusedformer.ops.op import Op
from fusedformer.reference import rotary as reference
from fusedformer.reference.gradients import Gradients, Tensors


def rotary(
    x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    """Rotary positions for a projection's result, which is (samples, tokens, heads * size).

    `cos` and `sin` are (samples or 1, tokens, size), as a model's own module gives them. With a
    `weight`, each head first goes through an RMSNorm, in the same pass.
    """
    check_rotary(x, cos, sin, weight)
    if needs_more_than_kernels(x, cos, sin, weight):
        backends.fall_back("rotary", "trained or float64 angles")
        return _rotary.run_reference((x, cos, sin, weight, eps))[0]
    return _rotary.run(x, cos, sin, weight, eps)[0]


def needs_more_than_kernels(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None) -> bool:
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        return True
    dtypes = [y.dtype for y in (cos, sin, weight) if y is not None]
    return x.dtype != torch.float64 and torch.float64 in dtypes


def check_rotary(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None) -> None:
    op = "rotary"
    shape, angles = floating_shape(op, "x", x, 3), floating_shape(op, "cos", cos, 3)
    size = angles[-1]
    if len(shape) != 3 or size == 0 or size % 2 or shape[2] % size:
        raise invalid(op, "x", f"be (samples, tokens, heads * {size}), with an even size", x)
    if len(angles) != 3 or (angles[0] != 1 and angles[0] != shape[0]) or angles[1] != shape[1]:
        raise invalid(op, "cos", f"have a row for each token of x's {tuple(shape)}", cos)
    if floating_shape(op, "sin", sin, 3) != angles:
        raise invalid(op, "sin", f"have cos's shape {tuple(angles)}", sin)
    if weight is not None and floating_shape(op, "weight", weight, 1) != (size,):
        raise invalid(op, "weight", f"be a vector of {size} values", weight)


class _Rotary(Op):
    tensors = ("x", "cos", "sin", "weight?")
    options = "float eps"

    def reference(self, *args: Any) -> Tensors:
        return (reference.rotary(*args),)

    def on_torch(self, *args: Any) -> Tensors:
        return (torch_ops.rotary(*args),)

    def sample(self, args: Sequence[Any], backend: str) -> samples.Sample:
        x, cos, sin, weight, _ = args
        size = samples.static(cos.shape[-1])
        width = max(1, samples.static(x.shape[-1]) // size) * size
        angles = [samples.Operand((1, 5, size), y.dtype) for y in (cos, sin)]
        operands = samples.like(x, 2, 5, width), *angles, samples.like(weight, size)
        return samples.Sample(operands, (1e-6,))

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        x, cos, sin, weight, eps = args
        out = dense_like(x)
        kernels.rotary(*map(evenly_spaced, (x, cos, sin)), weight, out, eps, False)
        return (out,)

    def save(self, inputs: tuple[Any, ...], results: Tensors) -> tuple[Any, ...]:
        """A rotation alone is linear, so its backward needs no `x`."""
        return None if inputs[3] is None else inputs[0], *inputs[1:]

    def backward(
        self, kernels: Any, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        (x, cos, sin, weight), (eps,) = saved, options
        turned = dense_like(grads[0])
        kernels.rotary(*map(evenly_spaced, (grads[0], cos, sin)), None, turned, eps, True)
        if weight is None:
            return (turned,)
        grad_x = dense_like(x) if needs[0] else None
        grad_weight = dense_like(weight) if needs[3] else None
        grad, heads, grad_heads = (
            None if y is None else y.reshape(-1, cos.shape[-1]) for y in (turned, x, grad_x)
        )
        results = grad_heads, None, grad_weight, None
        kernels.add_norm_backward(grad, None, heads, weight, None, *results, eps, False, 0.0)
        return grad_x, None, None, grad_weight

    def reference_backward(
        self, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        x, cos, sin, _ = saved
        if x is not None:
            return super().reference_backward(needs, grads, saved, *options)
        back = -sin.roll(sin.shape[-1] // 2, -1)
        return reference.rotary(grads[0], cos, back, None, *options), None, None, None


_rotary = _Rotary("rotary")
