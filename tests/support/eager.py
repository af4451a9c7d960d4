"""Each op as a PyTorch user would write it, independently of the package's reference."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from fusedformer import backends
from fusedformer.reference.dropout import kept

ACTIVATIONS = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def draw_seed(like):
    return torch.randint(2**63 - 1, (), device=like.device)


def dropout(x, p, seed=None, rows=None, keep=None):
    """With the mask that the op draws from the same generator state."""
    if p == 0:
        return x
    if backends.forced == "torch":
        if keep is None:
            layout = torch.contiguous_format if x.is_cuda else torch.preserve_format
            keep = F.dropout(
                torch.ones_like(x, dtype=torch.float32, memory_format=layout), p
            ).bool()
        return x * keep / (1 - p or 1)
    if rows is None:
        rows = torch.arange(math.prod(x.shape[:-1]), device=x.device).view(x.shape[:-1])
    mask = kept(draw_seed(x) if seed is None else seed, rows, x.shape[-1], p)
    return x * mask / (1 - p) if p < 1 else x * 0


def softmax(scores, mask=None, scale=1.0, is_causal=False, dropout_p=0.0):
    logits = scores * scale
    if mask is not None:
        logits = (
            logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
        )
    if is_causal:
        logits = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).triu(1), -torch.inf)
    if scores.is_cuda and torch.is_autocast_enabled("cuda"):
        return dropout(torch._safe_softmax(logits.float(), -1), dropout_p)
    return dropout(torch._safe_softmax(logits, -1), dropout_p).to(scores.dtype)


def attention(
    q,
    k,
    v,
    mask=None,
    dropout_p=0.0,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
    window_size=None,
    **stream,
):
    if window_size is not None:
        (left, right), queries, keys = window_size, q.shape[-2], k.shape[-2]
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        seen = seen if left < 0 else seen.triu(keys - queries - left)
        seen = seen if right < 0 else seen.tril(keys - queries + right)
        seen, is_causal = seen.tril() if is_causal else seen, False
        if mask is None or mask.dtype == torch.bool:
            mask = seen if mask is None else mask & seen
        else:
            mask = torch.where(seen, mask, -torch.inf)
    if dropout_p == 0:
        return F.scaled_dot_product_attention(
            q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if backends.forced == "torch" and q.is_cuda:
        pytest.skip("SDPA's GPU kernels draw masks of their own")
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v = q.to(wide), k.to(wide), v.to(wide)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    weights = softmax(q @ k.mT, mask, scale or q.shape[-1] ** -0.5, is_causal)
    return (dropout(weights, dropout_p, **stream) @ v).to(dtype)


def varlen_attention(
    q, k, v, cu_q, cu_k, max_q, max_k, *, relative_bias=None, is_causal=False, **options
):
    outputs, p = [], options.get("dropout_p", 0.0)
    # SDPA draws one mask for the padded sequences.
    shape = len(cu_q) - 1, q.shape[1], max_q, max_k
    padded = (
        F.dropout(torch.ones(shape, device=q.device), p).bool()
        if backends.forced == "torch"
        else None
    )
    seed = draw_seed(q)
    for queries, keys in zip(
        itertools.pairwise(cu_q.tolist()), itertools.pairwise(cu_k.tolist()), strict=True
    ):
        query_at, key_at = (torch.arange(b - a, device=q.device) for a, b in (queries, keys))
        distance = key_at - query_at[:, None]
        mask = (
            q.new_zeros(distance.shape)
            if relative_bias is None
            else relative_bias[:, distance + max_q - 1]
        )
        mask = mask.masked_fill(distance > 0, -torch.inf) if is_causal else mask
        rows = torch.arange(q.shape[1], device=q.device)[:, None] * len(q) + queries[0] + query_at
        parts = (
            x[slice(*span)].transpose(0, 1) for x, span in ((q, queries), (k, keys), (v, keys))
        )
        keep = None if padded is None else padded[len(outputs), :, : len(query_at), : len(key_at)]
        out = attention(*parts, mask, seed=seed, rows=rows, keep=keep, **options)
        outputs.append(out.transpose(0, 1))
    return torch.cat(outputs)


def _add_norm(norm, x, residual, dropout_p, return_sum):
    total = dropout(x, dropout_p) if residual is None else dropout(x, dropout_p) + residual
    return (norm(total), total) if return_sum else norm(total)


def add_layer_norm(
    x, residual, weight=None, bias=None, eps=1e-5, *, dropout_p=0.0, return_sum=False
):
    def norm(total):
        # torch takes a bias only of the weight's dtype, which it finds from the weight.
        scale = torch.ones_like(bias) if weight is None and bias is not None else weight
        is_mixed = scale is not None and scale.dtype.itemsize > total.dtype.itemsize
        if is_mixed and total.is_cuda and not torch.is_autocast_enabled("cuda"):
            return norm(total.to(scale.dtype)).to(total.dtype)
        return F.layer_norm(total, total.shape[-1:], scale, bias, eps)

    return _add_norm(norm, x, residual, dropout_p, return_sum)


def add_rms_norm(x, residual, weight=None, eps=1e-6, *, dropout_p=0.0, return_sum=False):
    return _add_norm(
        lambda total: F.rms_norm(total, total.shape[-1:], weight, eps),
        x,
        residual,
        dropout_p,
        return_sum,
    )


def rotary(x, cos, sin, weight=None, eps=1e-6):
    heads = x.unflatten(-1, (-1, cos.shape[-1]))
    if weight is not None:
        heads = F.rms_norm(heads, cos.shape[-1:], weight.to(x.dtype), eps)
    half = cos.shape[-1] // 2
    turned = torch.cat([-heads[..., half:], heads[..., :half]], -1)
    return (heads * cos.unsqueeze(2) + turned * sin.unsqueeze(2)).flatten(-2).to(x.dtype)


def linear(x, weight, bias=None, activation=None):
    return ACTIVATIONS[activation](F.linear(x, weight, bias))


def feed_forward(x, w1, b1, w2, b2, activation="gelu", *, up=None, dropout_p=0.0):
    hidden = linear(x, w1, b1, activation)
    return F.linear(dropout(hidden if up is None else hidden * F.linear(x, up), dropout_p), w2, b2)


def low_rank_linear(x, weight, bias, down, up, scaling, dropout_p=0.0, activation=None, gate=None):
    x = ACTIVATIONS[activation](x) if gate is None else ACTIVATIONS[activation](x) * gate
    return F.linear(x, weight, bias) + F.linear(F.linear(dropout(x, dropout_p), down), up) * scaling


def linear_cross_entropy(x, linear_weight, target, linear_bias=None, **options):
    logits = F.linear(x, linear_weight, linear_bias).flatten(0, -2)
    loss = F.cross_entropy(logits, target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss
