"""One typical call of each op, for tests that apply to them all."""

import math

import torch

from fusedformer.ops.low_rank import low_rank_linear
from fusedformer.ops.qkv import qkv
from fusedformer.ops.rotary import rotary


def _varlen(ops, q, k, v, bias, p):
    offsets = torch.arange(0, len(q) + 1, 5, device=q.device)
    return ops.varlen_attention(q, k, v, offsets, offsets, 5, 5, relative_bias=bias, dropout_p=p)


def _qkv(ops, x, *parameters):
    if not hasattr(ops, "fuse"):
        return torch.cat([ops.linear(x, *parameters[i : i + 2]) for i in (0, 2, 4)], -1)
    return torch.cat(list(qkv(x, *parameters[:6])), -1)


def _rotary(ops, x, weight, p):
    angles = torch.arange(40, device=x.device).view(1, 5, 8).float()
    return (rotary if hasattr(ops, "fuse") else ops.rotary)(x, angles.cos(), angles.sin(), weight)


def _low_rank(ops, x, weight, bias, down, up, gate, p):
    function = low_rank_linear if hasattr(ops, "fuse") else ops.low_rank_linear
    return function(x, weight, bias, down, up, 0.5, p, "silu", gate)


def _loss(ops, x, weight, bias, p):
    target = torch.arange(math.prod(x.shape[:-1]), device=x.device).view(x.shape[:-1]) % 7
    options = {"reduction": "none", "ignore_index": 2, "label_smoothing": 0.125}
    return ops.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)


# name -> (function of the ops' namespace, the tensors and dropout_p; shapes for n samples)
CALLS = {
    "softmax": (
        lambda ops, x, mask, p: ops.softmax(x, mask=mask, scale=0.5, dropout_p=p),
        lambda n: [(n, 2, 5, 7), (5, 7)],
    ),
    "attention": (
        lambda ops, q, k, v, mask, p: ops.attention(q, k, v, mask, p),
        lambda n: [(n, 2, 5, 8), (n, 2, 7, 8), (n, 2, 7, 8), (1, 2, 5, 7)],
    ),
    "varlen_attention": (_varlen, lambda n: [(5 * n, 2, 8)] * 3 + [(2, 9)]),
    "add_layer_norm": (
        lambda ops, x, r, w, b, p: ops.add_layer_norm(x, r, w, b, dropout_p=p),
        lambda n: [(n, 5, 24), (n, 5, 24), (24,), (24,)],
    ),
    "add_rms_norm": (
        lambda ops, x, r, w, p: torch.mul(*ops.add_rms_norm(x, r, w, dropout_p=p, return_sum=True)),
        lambda n: [(n, 5, 24), (n, 5, 24), (24,)],
    ),
    "rotary": (_rotary, lambda n: [(n, 5, 24), (8,)]),
    "linear": (
        lambda ops, x, w, b, p: ops.linear(x, w, b, "gelu"),
        lambda n: [(n, 5, 12), (9, 12), (9,)],
    ),
    "qkv": (_qkv, lambda n: [(n, 5, 12), (9, 12), (9,), (4, 12), (4,), (6, 12), (6,)]),
    "feed_forward": (
        lambda ops, x, w1, b1, w2, b2, up, p: ops.feed_forward(
            x, w1, b1, w2, b2, "silu", up=up, dropout_p=p
        ),
        lambda n: [(n, 5, 12), (20, 12), (20,), (12, 20), (12,), (20, 12)],
    ),
    "low_rank_linear": (
        _low_rank,
        lambda n: [(n, 5, 12), (9, 12), (9,), (2, 12), (9, 2), (n, 5, 12)],
    ),
    "linear_cross_entropy": (_loss, lambda n: [(n, 5, 12), (9, 12), (9,)]),
}
WITH_DROPOUT = [x for x in CALLS if x not in ("linear", "linear_cross_entropy", "qkv", "rotary")]


def call(name, ops, dropout_p=0.0):
    function = CALLS[name][0]
    return lambda *tensors: function(ops, *tensors, dropout_p)


def inputs(name, samples=3, requires_grad=False, **options):
    shapes = CALLS[name][1](samples)
    # Weight matrices are scaled as a model's are, so that results stay near 1.
    scales = [shape[-1] ** -0.5 if len(shape) == 2 else 1 for shape in shapes]
    return [
        torch.empty(shape, **options).normal_(std=scale).requires_grad_(requires_grad)
        for shape, scale in zip(shapes, scales, strict=True)
    ]


def results(function, tensors):
    """The output and every gradient, from a fixed generator state."""
    torch.manual_seed(7)
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    weights = torch.arange(out.numel(), device=out.device).view(out.shape).sin()
    return [out.detach(), *torch.autograd.grad(out, leaves, weights.to(out.dtype))]
