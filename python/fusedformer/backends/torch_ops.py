"""The "torch" backend: PyTorch's own fused operators, on any device. Dropout is torch's too."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.reference import attention as reference_attention
from fusedformer.reference.gradients import differentiate
from fusedformer.reference.linear import linear
from fusedformer.reference.low_rank import activated
from fusedformer.reference.rotary import rotate
from fusedformer.reference.varlen_attention import padded, positions, score_bias
from fusedformer.reference.window import packed_shift, with_window


def dropout(x: Tensor, p: float) -> Tensor:
    return F.dropout(x, p) if p else x


def softmax(scores: Tensor, mask: Tensor | None, scale: float, is_causal: bool, p: float) -> Tensor:
    if mask is None and not is_causal:
        return dropout(
            torch.ops.aten._safe_softmax(scores if scale == 1 else scores * scale, -1), p
        )
    if mask is not None and mask.dtype != torch.bool:
        logits = torch.add(mask.float(), scores, alpha=scale)
    else:
        logits = scores * scale if mask is None else torch.where(mask, scores * scale, -torch.inf)
    if is_causal:
        logits = torch.where(
            _lower_triangle(scores.shape[-2], scores.shape[-1], scores), logits, -torch.inf
        )
    return dropout(torch.ops.aten._safe_softmax(logits, -1), p).to(scores.dtype)


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    p: float,
) -> tuple[Tensor, Tensor]:
    total = x = dropout(x, p) if residual is None else dropout(x, p) + residual
    if any(y is not None and y.dtype != x.dtype for y in (weight, bias)):
        x, weight, bias = x.float(), _as_float32(weight), _as_float32(bias)
    if centered:
        # Without a weight, torch's backward would not find the bias's dtype.
        weight = torch.ones_like(bias) if weight is None and bias is not None else weight
        out = F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    else:
        out = F.rms_norm(x, x.shape[-1:], weight, eps)
    return out.to(total.dtype), total


def rotary(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    heads = x.unflatten(-1, (x.shape[-1] // cos.shape[-1], cos.shape[-1]))
    if weight is not None:
        heads = add_norm(heads, None, weight, None, eps, False, 0.0)[0]
    return rotate(heads, cos, sin).flatten(-2).to(x.dtype)


def feed_forward(x: Tensor, *rest: Any) -> Tensor:
    w1, b1, w2, b2, up, activation, p = rest
    hidden = linear(x, w1, b1, activation)
    return F.linear(dropout(hidden if up is None else hidden * F.linear(x, up), p), w2, b2)


def sdpa_is_fast(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether, on a GPU, one of its kernels takes these without storing the scores."""
    return (
        query.shape[-1] % 8 == 0
        and value.shape[-1] % 8 == 0
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        and (mask is None or mask.dtype in (torch.bool, query.dtype))
        and _fits_a_grid(query)
    )


def _fits_a_grid(query: Tensor) -> bool:
    """SDPA's GPU kernels give samples and heads an axis each. A traced size gets no guard."""
    return not any(type(size) is int and not 0 < size < 1 << 16 for size in query.shape[:2])


def _aligned(x: Tensor) -> Tensor:
    """SDPA picks a GPU kernel without looking at addresses, and that kernel then refuses them."""
    if torch.compiler.is_compiling() or x.shape[-1] % 8 or x.stride(-1) != 1:
        return x
    is_aligned = not any(step % 8 for step in (x.storage_offset(), *x.stride()[:-1]))
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _for_gpu_kernels(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The same operands, in a form that SDPA's kernels neither refuse nor fail on."""
    query, key, value = map(_aligned, (query, key, value))
    # The kernel that takes masks and float32 wants one dtype, and a key for each head.
    groups = query.shape[1] // max(key.shape[1], 1)
    if groups > 1 and (mask is not None or query.dtype is torch.float32 or not _fits_a_grid(query)):
        key, value = (x.repeat_interleave(groups, 1) for x in (key, value))
    if mask is None:
        return query, key, value, None
    is_wider = mask.dtype not in (torch.bool, query.dtype)
    if is_wider and not torch.is_autocast_enabled(query.device.type):
        query, key, value = query.float(), key.float(), value.float()
    if mask.shape[-1] != key.shape[2] or mask.stride(-1) != 1:
        mask = mask.expand(-1, -1, -1, key.shape[2]).contiguous()
    if not torch.compiler.is_compiling():
        if mask.storage_offset() % 8:
            mask = mask.clone()  # SDPA aligns a mask's strides, but not its start
        # It keeps what its backward needs only if one of these three trains, and not for a mask.
        trains_mask = torch.is_grad_enabled() and mask.requires_grad
        if trains_mask and not any(x.requires_grad for x in (query, key, value)):
            query = query.detach().requires_grad_()
    return query, key, value, mask


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    is_causal: bool,
    p: float,
    left: int = -1,
    right: int = -1,
) -> Tensor:
    """On (samples, heads, tokens, width)."""
    queries, keys = query.shape[2], key.shape[2]
    mask = with_window(mask, (left, right), queries, keys, query)
    if is_causal and mask is not None:
        mask, is_causal = with_window(mask, (-1, 0), queries, keys, query, shift=0), False
    dtype = query.dtype
    if mask is not None:
        mask = _without_repeats(mask[(None,) * (4 - mask.dim())])
    if not query.is_cpu:
        query, key, value, mask = _for_gpu_kernels(query, key, value, mask)
        if not _fits_a_grid(query):
            weights = softmax(query.float() @ key.float().mT, mask, scale, is_causal, p)
            return (weights @ value.float()).to(dtype)
    is_grouped = bool(query.shape[1] != key.shape[1])
    out = F.scaled_dot_product_attention(
        query, key, value, mask, p, is_causal, scale=scale, enable_gqa=is_grouped
    )
    if out.requires_grad and not (query.is_cpu or torch.compiler.is_compiling()):
        out.register_hook(lambda grad: None if grad is None else _aligned(grad))
    if out.requires_grad and p == 0 and not torch.compiler.is_compiling():
        out = _SecondOrder.apply(out, query, key, value, mask, scale, is_causal)
    if mask is not None and not _zeroes_empty_rows(query):
        visible = mask if mask.dtype == torch.bool else mask != -torch.inf
        out = torch.where(visible.any(-1, keepdim=True), out, 0)
    return out.to(dtype)


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    """Pads the sequences to the longest, without reading a value back from the device."""
    table, cu_seq_q, cu_seq_k, max_q, max_k, scale, is_causal, p, left, right = rest
    count, tokens, keys = len(cu_seq_q) - 1, len(query), len(key)
    if tokens == 0 or keys == 0:
        count, max_q, max_k, table = 1, tokens, keys, None
    if table is None and has_one_length(query, key, count, max_q, max_k):
        query = query.unflatten(0, (count, max_q)).transpose(1, 2)
        key, value = (x.unflatten(0, (count, max_k)).transpose(1, 2) for x in (key, value))
        out = attention(query, key, value, None, scale, is_causal, p, left, right)
        return out.transpose(1, 2).flatten(0, 1)
    query_at, key_at = positions(cu_seq_q, max_q, tokens), positions(cu_seq_k, max_k, keys)
    mask = (key_at < keys)[:, None, None]
    if is_causal:
        mask = mask & _lower_triangle(max_q, max_k, query)
    if table is not None:
        mask = torch.where(mask, score_bias(table, max_q, max_k), -torch.inf)
    visible = with_window(
        mask, (left, right), max_q, max_k, query, packed_shift(cu_seq_q, cu_seq_k)
    )
    out = attention(
        padded(query, query_at),
        padded(key, key_at),
        padded(value, key_at),
        visible,
        scale,
        False,
        p,
    )
    token = torch.arange(tokens, device=query.device)
    sequence = torch.searchsorted(cu_seq_q[1:].long(), token, right=True).clamp_(max=count - 1)
    rows = sequence * max_q + (token - cu_seq_q[sequence]).clamp_(0, max_q - 1)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, rows)


def has_one_length(query: Tensor, key: Tensor, count: int, max_q: int, max_k: int) -> bool:
    return len(query) == count * max_q and len(key) == count * max_k


def _as_float32(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float()


def _lower_triangle(rows: int, cols: int, like: Tensor) -> Tensor:
    return torch.ones(rows, cols, dtype=torch.bool, device=like.device).tril()


def _without_repeats(mask: Tensor) -> Tensor:
    """SDPA turns a bool mask into floats, and would store every repeat."""
    if mask.requires_grad:
        return mask
    return mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride()[:3])]


def _zeroes_empty_rows(query: Tensor) -> bool:
    """cuDNN, which serves half precision from Hopper on, and other makers' kernels may not."""
    if not query.is_cuda or torch.version.hip:
        return query.is_cpu
    return query.dtype is torch.float32 or torch.cuda.get_device_capability(query.device) < (9, 0)


class _SecondOrder(torch.autograd.Function):
    """Passes SDPA's result on. Its kernels lack a double backward, so that is the reference's."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *args: Any) -> Tensor:
        ctx.save_for_backward(*args[:4])
        ctx.options = args[4:]
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grad, *[None] * 6
        options = None, *ctx.options, 0.0
        grads = differentiate(
            lambda *tensors: (reference_attention.attention(*tensors, *options),),
            ctx.saved_tensors,
            ctx.needs_input_grad[1:5],
            [grad],
        )
        return None, *grads, None, None


def low_rank_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, *rest: Any
) -> Tensor:
    gate, activation, scaling, dropout_p = rest
    x = activated(x, gate, activation)
    return F.linear(x, weight, bias) + F.linear(F.linear(dropout(x, dropout_p), down) * scaling, up)


def linear_cross_entropy(x: Tensor, linear_weight: Any, linear_bias: Any, *rest: Any) -> Tensor:
    target, weight, reduction, ignore_index, smoothing = rest
    logits = x if linear_weight is None else F.linear(x, linear_weight, linear_bias)
    return F.cross_entropy(
        logits.float(),
        target,
        None if weight is None else weight.float(),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=smoothing,
    )
