import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer import backends
from fusedformer.backends import torch_ops
from fusedformer.ops import samples, tracing
from fusedformer.ops.arguments import (
    as_grid,
    check_dropout,
    check_mask,
    floating_shape,
    invalid,
    without_causal_bias,
)
from fusedformer.ops.autocast import autocast_lower
from fusedformer.ops.direct import direct_kernels
from fusedformer.ops.op import Op
from fusedformer.ops.tracing import PLAIN_TENSORS, TRACED_TENSORS
from fusedformer.reference import attention as reference
from fusedformer.reference.gradients import Gradients, Tensors
from fusedformer.reference.window import NO_WINDOW, Window, with_window

# The keys fill more than one tile of any kernel.
SAMPLE_QUERIES, SAMPLE_KEYS = 19, 141
_FARTHEST = 2**31 - 1


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: Window = NO_WINDOW,
) -> Tensor:
    """A drop-in for `F.scaled_dot_product_attention` that never stores the score matrix.

    A float `attn_mask` gets a gradient. A query with every key masked gives zeros. With
    `window_size=(left, right)`, a query sees so many keys to each side, or all of them for -1.
    """
    window = checked_window("attention", window_size)
    if is_causal and attn_mask is not None:
        raise invalid("attention", "attn_mask", "be None when is_causal is set", attn_mask)
    if attn_mask is not None and type(attn_mask) is not Tensor:
        attn_mask, is_causal = without_causal_bias(attn_mask, query, False)
    if (special := _needs_sdpa(query, key, value, attn_mask)) is not None:
        backends.fall_back("attention", special)
        if window != NO_WINDOW:
            sizes = query.size(-2), key.size(-2), query
            attn_mask = with_window(attn_mask, window, *sizes)
            attn_mask = with_window(attn_mask, (-1, 0 if is_causal else -1), *sizes, shift=0)
            is_causal = False
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    out = attend_in_any_layout(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, window
    )
    if out.is_contiguous() or _sdpa_follows_query(query, key, value, attn_mask, dropout_p):
        return out
    return out.contiguous()


def checked_window(op: str, window: Any) -> Window:
    if window is NO_WINDOW:
        return NO_WINDOW
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not (
        is_pair and all(isinstance(x, (Integral, torch.SymInt)) and int(x) >= -1 for x in window)
    ):
        raise invalid(op, "window_size", "be two ints, each -1 or more", window)
    return min(int(window[0]), _FARTHEST), min(int(window[1]), _FARTHEST)


def _needs_sdpa(query: Any, key: Any, value: Any, mask: Any) -> str | None:
    """Names what gives SDPA a meaning of its own, if anything does."""
    if torch.overrides.has_torch_function((query, key, value, mask)):
        active = tracing.active()
        if active is not None and active.observer is not None:
            return active.observer
        for x in (query, key, value, mask):
            if isinstance(x, Tensor) and type(x) not in (*PLAIN_TENSORS, *TRACED_TENSORS):
                return "tensor subclasses"
    return "nested tensors" if isinstance(query, Tensor) and query.is_nested else None


def _sdpa_follows_query(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float
) -> bool:
    """Whether SDPA lays out its result like the query, or else contiguously. Callers `view` it."""
    trains_mask = mask is not None and mask.requires_grad
    return (
        query.dim() in (3, 4)
        and key.shape == value.shape
        and key.shape[:-3] == query.shape[:-3]
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        and not (query.is_cpu and (dropout_p > 0 or trains_mask))
    )


def attend_in_any_layout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: Window = NO_WINDOW,
) -> Tensor:
    """`attention`, with the result laid out like the query, so that joining heads is free."""
    op = "attention"
    is_plain = dropout_p == 0 and window == NO_WINDOW
    if is_plain and (kernels := direct_kernels(op, query, key, value, attn_mask)):
        out = kernels.attention_direct(
            query, key, value, attn_mask, scale, is_causal, bool(enable_gqa)
        )
        if out is not None:
            return out
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast_lower(query, key, value)
        if attn_mask is not None and attn_mask.dtype != torch.float32:
            (attn_mask,) = autocast_lower(attn_mask)
    q, k, v = operand_shapes(op, query, key, value, 3 if enable_gqa else 2)
    if k[-2] != v[-2]:
        raise invalid(op, "value", f"have key's {k[-2]} tokens", value)

    usual = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and q[1] == k[1] == v[1]
    leading = (q[0], q[1]) if usual else _broadcast_heads(query, key, value, enable_gqa)
    if attn_mask is not None:
        check_mask(op, "attn_mask", attn_mask, query.dtype, (*leading, q[-2], k[-2]))
    if not usual and len(leading) == 1 and not enable_gqa:
        # Triton compiles a kernel for each number of heads, and this is as likely a batch size.
        query, key, value = (x.expand(*leading, -1, -1)[:, None] for x in (query, key, value))
        attn_mask = (
            attn_mask[:, None] if attn_mask is not None and attn_mask.dim() == 3 else attn_mask
        )
    elif not usual:
        *outer, heads = leading or (1,)
        query = _fold(query, outer, heads)
        key, value = (_fold(x, outer, x.shape[-3] if x.dim() > 2 else 1) for x in (key, value))
        key, value = with_equal_heads(key, value, heads)
        attn_mask = None if attn_mask is None else as_grid(attn_mask, outer)
    check_dropout(op, dropout_p)
    out = _attention.run(
        query, key, value, attn_mask, None, None, None, 0, 0, scale, is_causal, dropout_p, *window
    )[0]
    return out if usual else out.reshape(*leading, q[-2], v[-1])


def operand_shapes(
    op: str, query: Tensor, key: Tensor, value: Tensor, least_rank: int
) -> tuple[torch.Size, torch.Size, torch.Size]:
    q = floating_shape(op, "query", query, least_rank)
    k = floating_shape(op, "key", key, least_rank)
    v = floating_shape(op, "value", value, least_rank)
    dtype = query.dtype
    if key.dtype != dtype or k[-1] != q[-1]:
        raise invalid(op, "key", f"have query's dtype {dtype} and width {q[-1]}", key)
    if value.dtype != dtype:
        raise invalid(op, "value", f"have query's dtype {dtype}", value)
    return q, k, v


def check_groups(op: str, name: str, x: Tensor, heads: int, query_heads: int) -> None:
    if heads != query_heads and (heads == 0 or query_heads % heads):
        raise invalid(op, name, f"have a number of heads that divides query's {query_heads}", x)


def with_equal_heads(key: Tensor, value: Tensor, query_heads: int) -> tuple[Tensor, Tensor]:
    """Kernels group keys and values alike. The rare call that does not gets one of each a head."""
    if key.shape[1] == value.shape[1]:
        return key, value
    key, value = (x.repeat_interleave(query_heads // max(x.shape[1], 1), 1) for x in (key, value))
    return key, value


def _broadcast_heads(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[int, ...]:
    """The output's dimensions before the last two."""
    leading = list(query.shape[:-2])
    for name, x in (("key", key), ("value", value)):
        sizes = list(x.shape[:-2])
        if grouped:
            check_groups("attention", name, x, sizes[-1], leading[-1])
            sizes[-1] = leading[-1]
        leading = sizes[: max(0, len(sizes) - len(leading))] + leading
        for index in range(-len(sizes), 0):
            if leading[index] == 1:
                leading[index] = sizes[index]
            elif sizes[index] != 1 and sizes[index] != leading[index]:
                raise invalid(
                    "attention", name, f"broadcast with query's shape {tuple(query.shape)}", x
                )
    return tuple(leading)


def _fold(x: Tensor, outer: Sequence[int], heads: int) -> Tensor:
    matrices = (heads, *x.shape[-2:])
    return x.expand(*outer, *matrices).reshape(math.prod(outer), *matrices)


def scale_for(query: Tensor, scale: float | None) -> float:
    return scale if scale is not None else 1 / math.sqrt(max(query.shape[-1], 1))


class Attention(Op):
    """Dense input is (samples, heads, tokens, width) and `bias` its mask. Packed input is
    (tokens, heads, width) and `bias` its relative bias."""

    tensors = ("query", "key", "value", "bias?", "cu_seq_q?", "cu_seq_k?", "seed?")
    options = (
        "SymInt max_q, SymInt max_k, float? scale, bool is_causal, float dropout_p, "
        "int left, int right"
    )

    def reference(self, *args: Any) -> Tensors:
        query, key, value, mask, _, _, seed, _, _, scale, is_causal, dropout_p, left, right = args
        scale = scale_for(query, scale)
        mask = with_window(mask, (left, right), query.shape[2], key.shape[2], query)
        return (reference.attention(query, key, value, mask, seed, scale, is_causal, dropout_p),)

    def on_torch(self, *args: Any) -> Tensors:
        resolved: Any = *args[:4], scale_for(args[0], args[9]), *args[10:]
        return (torch_ops.attention(*resolved),)

    def sample(self, args: Sequence[Any], backend: str) -> samples.Sample:
        query, key, value, mask = args[:4]
        queries = 1 if samples.static(query.shape[2]) == 1 else SAMPLE_QUERIES
        tensors = [
            samples.like(x, 1, samples.static(x.shape[1]), tokens, samples.static(x.shape[3]))
            for x, tokens in ((query, queries), (key, SAMPLE_KEYS), (value, SAMPLE_KEYS))
        ]
        is_matrix = mask is not None and mask.dim() > 1 and samples.static(mask.shape[-2]) > 1
        is_matrix = is_matrix and (mask.requires_grad or mask.stride(-2) != 0)
        bias = samples.like(mask, 1, 1, queries if is_matrix else 1, SAMPLE_KEYS)
        p = samples.dropout(args[11])
        operands = *tensors, bias, None, None, samples.seed(p)
        return samples.Sample(operands, (0, 0, None, args[10], p, *samples.window(args[12:])))

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        query, value = args[0], args[2]
        max_q, max_k, scale, *rest = args[7:]
        *queries, width = query.shape
        if value.shape[-1] == width:
            out = torch.empty_like(query)  # in query's layout, so that joining heads is free
        else:
            out = query.new_empty((*queries, value.shape[-1]))
        stats = query.new_empty((*queries, 2), dtype=torch.float32) if training else None
        kernels.attention_forward(
            *args[:7], out, stats, max_q, max_k, scale_for(query, scale), *rest
        )
        return (out,) if stats is None else (out, stats)

    def is_small(self, args: Sequence[Any]) -> bool:
        keys = args[1].shape[2] if args[4] is None else args[8]
        return bool(args[0].numel() * max(1, keys // 512) <= backends.SMALL)

    def table_entry(self, args: Sequence[Any], is_traced: bool = False) -> tuple[str, str]:
        query, key, value, mask = args[:4]
        is_bias = mask is not None and mask.is_floating_point()
        # With dropout the choice may not depend on gradients: a checkpoint's first pass has none,
        # and its second must draw the same masks.
        may_train = is_bias and (args[11] > 0 or (mask.requires_grad and torch.is_grad_enabled()))
        # SDPA would need a mask for a window, and would visit every tile.
        is_usual = (
            torch_ops.sdpa_is_fast(query, key, value, mask) and not may_train and max(args[12:]) < 0
        )
        # SDPA has tensor cores in float32, and our kernels do not.
        if is_usual and query.dtype is torch.float32:
            return "attention", "float32"
        _, kind = super().table_entry(args, is_traced)
        return "attention", kind if is_usual or kind == "small" else "unusual"

    def beyond_limits(self, backend: str, args: Sequence[Any]) -> str | None:
        widest = backends.WIDEST_HEAD.get(backend)
        if widest is not None and max(args[0].shape[-1], args[2].shape[-1]) > widest:
            return f"head sizes above {widest}"
        return None

    def save(self, inputs: tuple[Any, ...], results: Tensors) -> tuple[Any, ...]:
        return *inputs, *results

    def backward(
        self, kernels: Any, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        max_q, max_k, scale, *rest = options
        found = [
            torch.empty_like(x) if need else None
            for x, need in zip(saved[:4], needs[:4], strict=True)
        ]
        kernels.attention_backward(
            grads[0], saved, found, max_q, max_k, scale_for(saved[0], scale), *rest
        )
        return found


_attention = Attention("attention")
