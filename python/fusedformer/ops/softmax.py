from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.backends import torch_ops
from fusedformer.ops import samples
from fusedformer.ops.arguments import (
    as_grid,
    check_dropout,
    check_mask,
    dense_like,
    floating_shape,
    without_causal_bias,
)
from fusedformer.ops.autocast import autocast_wider
from fusedformer.ops.direct import direct_kernels
from fusedformer.ops.op import Op
from fusedformer.reference import softmax as reference
from fusedformer.reference.dropout import dropout
from fusedformer.reference.gradients import Gradients, Tensors
from fusedformer.reference.precision import widened


def softmax(
    scores: Tensor,
    *,
    mask: Tensor | None = None,
    scale: float = 1.0,
    is_causal: bool = False,
    dropout_p: float = 0.0,
) -> Tensor:
    """`dropout(softmax(scores * scale + mask))` over the last axis, in one pass.

    A bool `mask` keeps a key where it is True, and a float one is added; it combines with
    `is_causal`. A row with every key masked gives zeros.
    """
    if mask is not None and type(mask) is not Tensor:
        mask, is_causal = without_causal_bias(mask, scores, is_causal)
    kernels = dropout_p == 0 and not is_causal and direct_kernels("softmax", scores, mask)
    if kernels and (out := kernels.softmax_direct(scores, mask, scale)) is not None:
        return out
    shape = floating_shape("softmax", "scores", scores, 2 if is_causal else 1)
    if mask is not None:
        check_mask("softmax", "mask", mask, scores.dtype, shape)
    if torch._C._is_any_autocast_enabled():
        scores = autocast_wider(scores)
    if len(shape) > 4:
        scores = as_grid(scores, shape[:-3])
        mask = None if mask is None else as_grid(mask, shape[:-3])
    check_dropout("softmax", dropout_p)
    out = _softmax.run(scores, mask, None, scale, is_causal, dropout_p)[0]
    return out.view(shape) if len(shape) > 4 else out


class _Softmax(Op):
    """Backward needs only the probabilities. They are the output, or else a second result: before
    dropout, and precise enough for the gradient of a float32 mask."""

    tensors = ("scores", "mask?", "seed?")
    options = "float scale, bool is_causal, float dropout_p"
    differentiable = 2

    def reference(self, *args: Any) -> Tensors:
        return (reference.softmax(*args),)

    def on_torch(self, *args: Any) -> Tensors:
        return (torch_ops.softmax(*args[:2], *args[3:]),)

    def sample(self, args: Sequence[Any], backend: str) -> samples.Sample:
        scores, mask, _, _, is_causal, dropout_p = args
        width = max(8, samples.narrowed(scores.shape[-1], 1 << 16))
        p = samples.dropout(dropout_p)
        rows = [samples.like(x, 1, 1, 5, width) for x in (scores, mask)]
        return samples.Sample((*rows, samples.seed(p)), (0.5, is_causal, p))

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        scores, mask, seed, scale, is_causal, dropout_p = args
        out = dense_like(scores)
        dtype = (
            out.dtype
            if not training or mask is None
            else torch.promote_types(out.dtype, mask.dtype)
        )
        apart = training and (seed is not None or dtype != out.dtype)
        probabilities = torch.empty_like(out, dtype=dtype) if apart else None
        kernels.softmax_forward(scores, mask, seed, out, probabilities, scale, is_causal, dropout_p)
        return (out,) if probabilities is None else (out, probabilities)

    def save(self, inputs: tuple[Any, ...], results: Tensors) -> tuple[Any, ...]:
        return results[-1], inputs[2]

    def backward(
        self, kernels: Any, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        if len(grads) > 1 and grads[1] is not None:  # only a second-order pass gets here
            return self.reference_backward(needs, grads, saved, *options)
        probabilities, seed = saved
        scale, _, dropout_p = options
        results = [dense_like(probabilities) if need else None for need in needs[:2]]
        kernels.softmax_backward(grads[0], probabilities, seed, *results, scale, dropout_p)
        return results

    def reference_backward(
        self, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        probabilities, seed = widened(saved[0]), saved[1]
        scale, _, dropout_p = options
        grad = 0 if grads[0] is None else dropout(widened(grads[0]), seed, dropout_p)
        if len(grads) > 1 and grads[1] is not None:
            grad = grad + grads[1]
        grad = probabilities * (grad - (grad * probabilities).sum(-1, keepdim=True))
        return grad * scale if needs[0] else None, grad if needs[1] else None


_softmax = _Softmax("softmax")
