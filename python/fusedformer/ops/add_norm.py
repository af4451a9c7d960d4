from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.backends import torch_ops
from fusedformer.ops import samples
from fusedformer.ops.arguments import (
    check_dropout,
    dense_like,
    evenly_spaced,
    floating_shape,
    invalid,
)
from fusedformer.ops.autocast import autocast_wider
from fusedformer.ops.direct import direct_kernels
from fusedformer.ops.op import Op
from fusedformer.reference import add_norm as reference
from fusedformer.reference.dropout import dropout
from fusedformer.reference.gradients import Gradients, Tensors, differentiate

# The elements that win back our Python, without and with an autograd node.
_LEAST_ON_A_CPU = 1 << 16, 1 << 19


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Any:
    """`LayerNorm(dropout(x) + residual)` over the last axis, in one pass over memory.

    Returns a tensor, or with `return_sum` that and the sum, which a pre-norm stack carries on.
    """
    return _add_norm(_layer_norm, x, residual, weight, bias, eps, dropout_p, return_sum)


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Any:
    """`add_layer_norm` without centring or bias, as in T5."""
    return _add_norm(_rms_norm, x, residual, weight, None, eps, dropout_p, return_sum)


def _add_norm(
    op: "_AddNorm",
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dropout_p: float,
    return_sum: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    plain = dropout_p == 0 and not return_sum and type(eps) is float
    if plain and (kernels := direct_kernels(op.name, x, residual, weight, bias)):
        out = kernels.add_norm_direct(x, residual, weight, bias, eps, op.centered)
        if out is not None:
            return out
    shape = floating_shape(op.name, "x", x, 1)
    dtype = x.dtype
    if residual is not None:
        if floating_shape(op.name, "residual", residual, 0) != shape:
            x, residual = _broadcast(op.name, x, residual)
            shape = x.shape
        if residual.dtype != dtype and (dtype := torch.result_type(x, residual)) == torch.float64:
            x = x.double()  # so that the reference is chosen
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and not (
            isinstance(parameter, Tensor)
            and parameter.shape == (shape[-1],)
            and parameter.is_floating_point()
            and (parameter.dtype != torch.float64 or dtype == torch.float64)
        ):
            raise invalid(op.name, name, f"be a vector of {shape[-1]} {dtype} values", parameter)
    if not isinstance(eps, (float, Real, Tensor, torch.SymFloat)):
        raise invalid(op.name, "eps", "be a number", eps)
    if op.autocast_widens and dtype != torch.float32 and torch._C._is_any_autocast_enabled():
        x = autocast_wider(x)
    check_dropout(op.name, dropout_p)
    # Without residual or dropout the sum is x itself, which is not copied.
    wants_sum = return_sum
    if residual is None and dropout_p == 0:
        wants_sum = False
    results = op.run(x, residual, weight, bias, None, eps, dropout_p, wants_sum)
    if not return_sum:
        return results[0]
    return results[0], (results[1] if wants_sum else x).to(dtype)


def is_small_layer_norm(x: Tensor) -> bool:
    """Whether torch's own is faster, with nothing to fuse into it."""
    least = _LEAST_ON_A_CPU[torch.is_grad_enabled()] if x.is_cpu else backends.SMALL
    return x.numel() < least and backends.forced is None


def drop(x: Tensor, dropout_p: float) -> Tensor:
    """Dropout alone. Even with its norm thrown away, a kernel beats torch's and stores no mask."""
    if backends.candidates(_rms_norm.name, x.device, x.dtype, "small")[:1] == (backends.TORCH,):
        return torch_ops.dropout(x, dropout_p)
    return add_rms_norm(x, None, dropout_p=dropout_p, return_sum=True)[1]


def _broadcast(op: str, x: Tensor, residual: Tensor) -> Sequence[Tensor]:
    for size, other in zip(x.shape[::-1], residual.shape[::-1], strict=False):
        if size != other and size != 1 and other != 1:
            raise invalid(op, "residual", f"broadcast with x's shape {tuple(x.shape)}", residual)
    return torch.broadcast_tensors(x, residual)


class _AddNorm(Op):
    """Backward keeps only the sum. As a result of the op it also carries second-order gradients."""

    tensors = ("x", "residual?", "weight?", "bias?", "seed?")
    options = "float eps, float dropout_p, bool wants_sum"
    differentiable = 2

    def __init__(self, name: str, centered: bool) -> None:
        super().__init__(name)
        self.centered = centered
        # Not every torch runs rms_norm in float32 under autocast.
        torch_op = "aten::layer_norm" if centered else "aten::rms_norm"
        self.autocast_widens = torch._C._dispatch_has_kernel_for_dispatch_key(
            torch_op, "AutocastCUDA"
        )

    def reference(self, *args: Any) -> Tensors:
        x, residual, weight, bias, seed, eps, dropout_p, _ = args
        return reference.add_norm(x, residual, weight, bias, seed, eps, self.centered, dropout_p)

    def on_torch(self, *args: Any) -> Tensors:
        x, residual, weight, bias, _, eps, dropout_p, _ = args
        return torch_ops.add_norm(x, residual, weight, bias, eps, self.centered, dropout_p)

    def sample(self, args: Sequence[Any], backend: str) -> samples.Sample:
        x, residual, weight, bias, _, _, dropout_p, wants_sum = args
        width, p = samples.narrowed(x.shape[-1], 1 << 16), samples.dropout(dropout_p)
        rows = [samples.like(y, 1, 5, width) for y in (x, residual)]
        vectors = [samples.like(y, width) for y in (weight, bias)]
        return samples.Sample((*rows, *vectors, samples.seed(p)), (1e-5, p, wants_sum))

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        x, residual, weight, bias, seed, eps, dropout_p, wants_sum = args
        if residual is None or residual.dtype == x.dtype:
            out = dense_like(x)
        else:
            out = x.new_empty(x.shape, dtype=torch.result_type(x, residual))
        keeps_sum = wants_sum or (training and (residual is not None or seed is not None))
        total = torch.empty_like(out) if keeps_sum else None
        residual = None if residual is None else evenly_spaced(residual)
        kernels.add_norm_forward(
            evenly_spaced(x),
            residual,
            weight,
            bias,
            seed,
            out,
            total,
            eps,
            self.centered,
            dropout_p,
        )
        return (out,) if total is None else (out, total)

    def save(self, inputs: tuple[Any, ...], results: Tensors) -> tuple[Any, ...]:
        return results[1] if len(results) > 1 else inputs[0], *inputs[2:]

    def backward(
        self, kernels: Any, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        total, weight, bias, seed = saved
        eps, dropout_p, _ = options
        grad_out = torch.zeros_like(total) if grads[0] is None else grads[0]
        grad_sum = evenly_spaced(grads[1]) if len(grads) > 1 and grads[1] is not None else None
        shared = seed is None and needs[0] and needs[1]  # without dropout the two are equal
        grad_x = dense_like(total) if needs[0] else None
        grad_residual = dense_like(total) if needs[1] and not shared else None
        grad_weight = dense_like(weight) if needs[2] else None
        grad_bias = dense_like(bias) if needs[3] else None
        kernels.add_norm_backward(
            evenly_spaced(grad_out),
            grad_sum,
            evenly_spaced(total),
            weight,
            seed,
            grad_x,
            grad_residual,
            grad_weight,
            grad_bias,
            eps,
            self.centered,
            dropout_p,
        )
        return grad_x, grad_x if shared else grad_residual, grad_weight, grad_bias

    def reference_backward(
        self, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        eps, dropout_p, _ = options
        grad, grad_weight, grad_bias = differentiate(
            lambda total, weight, bias: (
                reference.normalize(total, weight, bias, eps, self.centered),
                total,
            ),
            saved[:3],
            (needs[0] or needs[1], *needs[2:4]),
            grads,
        )
        grad_x = dropout(grad, saved[3], dropout_p) if needs[0] and grad is not None else None
        return grad_x, grad if needs[1] else None, grad_weight, grad_bias


_layer_norm = _AddNorm("add_layer_norm", centered=True)
_rms_norm = _AddNorm("add_rms_norm", centered=False)
