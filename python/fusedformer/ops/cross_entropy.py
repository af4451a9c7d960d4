import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.backends import torch_ops
from fusedformer.ops import samples, tracing
from fusedformer.ops.arguments import as_matrix, dense_like, floating_shape, invalid
from fusedformer.ops.autocast import autocast_lower, autocasts
from fusedformer.ops.linear import check_layer, linear, sample_layer
from fusedformer.ops.op import Op
from fusedformer.reference import cross_entropy as reference
from fusedformer.reference.gradients import Gradients, Tensors
from fusedformer.reference.precision import widened

_NAME = "linear_cross_entropy"
_REDUCTIONS = ("mean", "sum", "none")
# On a CPU, fewer do not win back the Python that runs our tiles.
_LEAST_LOGITS = {torch.float32: 1 << 19, torch.bfloat16: 1 << 10, torch.float16: 1 << 10}


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)` for class indices, with
    only a tile of the logits in memory. `target` has `input`'s shape, less its last dimension."""
    options = weight, reduction, -100 if ignore_index is None else ignore_index, label_smoothing
    if linear_weight is None:
        raise invalid(_NAME, "linear_weight", "be a matrix", None)
    if isinstance(linear_weight, Tensor) and linear_weight.dim() > 2:
        logits = _logits_at_each_position(input, linear_weight, linear_bias)
        loss = wide_loss(logits, None, None, target, *options)
    else:
        loss = wide_loss(input, linear_weight, linear_bias, target, *options)
    return loss if autocasts(input) else loss.to(input.dtype)


def wide_loss(
    x: Tensor,
    linear_weight: Tensor | None,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    """In at least float32. Without `linear_weight`, `x` is the logits."""
    classes = floating_shape(_NAME, "input", x, 1)[-1]
    if linear_weight is not None:
        if torch._C._is_any_autocast_enabled():
            x, linear_weight, linear_bias = autocast_lower(x, linear_weight, linear_bias)
        names = "linear_weight", "linear_bias"
        classes = check_layer(_NAME, x.dtype, classes, linear_weight, linear_bias, names)
    _check(x, classes, target, weight, reduction, ignore_index, smoothing)
    is_summed, flat = reduction != "none", target.reshape(-1).long()
    if _has_few_logits(x, classes):
        arguments = as_matrix(x), linear_weight, linear_bias, flat, weight
        loss = torch_ops.linear_cross_entropy(*arguments, reduction, ignore_index, smoothing)
        return loss if is_summed else loss.view(target.shape)
    # Computing gradients along with a sum saves making the logits again. Float16 has to wait for
    # the loss's scale, without which small probabilities would vanish.
    hurries = is_summed and linear_weight is not None and x.dtype is not torch.float16
    inputs = as_matrix(x), linear_weight, linear_bias
    early = sum(1 << i for i, y in enumerate(inputs) if y is not None and y.requires_grad)
    options = (
        is_summed,
        ignore_index,
        smoothing,
        early if hurries and torch.is_grad_enabled() else 0,
    )
    loss = _loss.run(*inputs, flat, weight, *options)[0]
    if reduction != "mean":
        return loss if is_summed else loss.view(target.shape)
    count = _counted(flat, weight, ignore_index)
    # As in torch, the mean of nothing is NaN, and its gradients are zeros.
    is_empty = count == 0
    return (loss / (count + is_empty)).masked_fill(is_empty, math.nan)


def _has_few_logits(x: Tensor, classes: int) -> bool:
    if not x.is_cpu or backends.forced or backends.ON_CPU[0] != "cpu" or tracing.active():
        return False
    return x.numel() * classes < _LEAST_LOGITS.get(x.dtype, 0) * x.shape[-1]


def _counted(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    counts = target != ignore_index
    if weight is None:
        return counts.sum()
    weights = weight[target.clamp(0, len(weight) - 1)].masked_fill(~counts, 0)
    return widened(weights).sum()


def _check(
    x: Tensor, classes: int, target: Any, weight: Any, reduction: Any, ignored: Any, smoothing: Any
) -> None:
    if not (
        isinstance(target, Tensor)
        and target.dtype in (torch.int64, torch.int32, torch.uint8)
        and target.shape == x.shape[:-1]
    ):
        raise invalid(_NAME, "target", f"be class indices of shape {tuple(x.shape[:-1])}", target)
    if weight is not None and (
        floating_shape(_NAME, "weight", weight, 1) != (classes,)
        or weight.dtype not in (x.dtype, torch.float32)
        or (weight.requires_grad and torch.is_grad_enabled())
    ):
        raise invalid(_NAME, "weight", f"be {classes} {x.dtype} values with no gradient", weight)
    if classes == 0:
        raise invalid(_NAME, "linear_weight", "have a row for some class", classes)
    if reduction not in _REDUCTIONS:
        raise invalid(_NAME, "reduction", f"be one of {_REDUCTIONS}", reduction)
    if not isinstance(ignored, (int, torch.SymInt)):
        raise invalid(_NAME, "ignore_index", "be an integer", ignored)
    if not 0 <= smoothing <= 1:
        raise invalid(_NAME, "label_smoothing", "be between 0 and 1", smoothing)


def _logits_at_each_position(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    """For torch's weight of (classes, *positions, inputs), with the classes last."""
    shape = weight.shape[:-1]
    if bias is not None and floating_shape(_NAME, "linear_bias", bias, 1) != shape:
        raise invalid(_NAME, "linear_bias", f"have the shape {tuple(shape)}", bias)
    logits = linear(x, weight.flatten(0, -2), None if bias is None else bias.flatten())
    return logits.unflatten(-1, shape).movedim(x.dim() - 1, -1)


def _new_gradients(inputs: Sequence[Any], needs: Sequence[Any]) -> list[Any]:
    return [dense_like(x) if need else None for x, need in zip(inputs[:3], needs, strict=False)]


def _flags(bits: int) -> list[bool]:
    return [bits // 2**i % 2 == 1 for i in range(3)]


class _LinearCrossEntropy(Op):
    """The bits of `early` name the inputs whose gradients forward computes too."""

    tensors = ("input", "linear_weight?", "linear_bias?", "target", "weight?")
    options = "bool is_summed, int ignore_index, float label_smoothing, int early"

    def reference(self, *args: Any) -> Tensors:
        return (reference.linear_cross_entropy(*args[:-1]),)

    def on_torch(self, *args: Any) -> Tensors:
        return (
            torch_ops.linear_cross_entropy(*args[:5], "sum" if args[5] else "none", *args[6:8]),
        )

    def is_small(self, args: Sequence[Any]) -> bool:
        x, linear_weight = args[:2]
        classes = x.shape[1] if linear_weight is None else len(linear_weight)
        return bool(len(x) * classes <= backends.SMALL)

    def sample(self, args: Sequence[Any], backend: str) -> samples.Sample:
        x, linear_weight, bias, target, weight, _, _, smoothing, _ = args
        width = samples.static(x.shape[1])
        classes = width if linear_weight is None else samples.narrowed(len(linear_weight))
        operands = (
            samples.like(x, 3, width),
            *sample_layer(linear_weight, bias, classes, width),
            samples.Operand((3,), target.dtype, values=(classes - 1, -1, 0)),
            None if weight is None else samples.Operand((classes,), weight.dtype),
        )
        return samples.Sample(operands, (False, -1, 0.25 if smoothing > 0 else 0.0, 0))

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        *tensors, is_summed, ignore_index, smoothing, early = args
        losses = args[0].new_empty(args[0].shape[0], dtype=torch.float32)
        grads = _new_gradients(tensors, _flags(early if training else 0))
        kernels.linear_cross_entropy(*tensors, None, losses, grads, ignore_index, smoothing)
        return losses.sum() if is_summed else losses, *(x for x in grads if x is not None)

    def last_backward(self, *args: Any) -> Gradients:
        return self.backward(*args, is_last_use=True)

    def backward(
        self,
        kernels: Any,
        needs: Sequence[bool],
        grads: Any,
        saved: Any,
        *options: Any,
        is_last_use: bool = False,
    ) -> Gradients:
        (grad,), (_, ignore_index, smoothing, early) = grads, options
        if _flags(early) == list(needs[:3]):
            scale, known = Tensor.mul_ if is_last_use else Tensor.mul, iter(saved[5:])
            return [scale(next(known), grad) if need else None for need in needs[:3]]
        factors, found = grad.expand(saved[3].shape), _new_gradients(saved, needs)
        unused = factors.new_empty(factors.shape)
        kernels.linear_cross_entropy(*saved[:5], factors, unused, found, ignore_index, smoothing)
        return found


_loss = _LinearCrossEntropy(_NAME)
