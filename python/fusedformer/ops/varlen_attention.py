from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.backends import cpu, torch_ops
from fusedformer.ops import samples
from fusedformer.ops.arguments import check_dropout, invalid
from fusedformer.ops.attention import (
    SAMPLE_KEYS,
    SAMPLE_QUERIES,
    Attention,
    check_groups,
    checked_window,
    operand_shapes,
    scale_for,
    with_equal_heads,
)
from fusedformer.ops.autocast import autocast_lower
from fusedformer.ops.op import Op
from fusedformer.reference import varlen_attention as reference
from fusedformer.reference.gradients import Tensors
from fusedformer.reference.window import NO_WINDOW, Window

_OP = "varlen_attention"


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: Window = NO_WINDOW,
    relative_bias: Tensor | None = None,
) -> Tensor:
    """`attention` on sequences packed end to end as (tokens, heads, width).

    Sequence i has the queries `cu_seq_q[i]:cu_seq_q[i + 1]`, at most `max_q` of them, and likewise
    its keys. `relative_bias` is a trainable (heads, max_q + max_k - 1) table, added to each score
    from position `key - query + max_q - 1`.
    """
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast_lower(query, key, value)
        if getattr(relative_bias, "dtype", None) != torch.float32:
            (relative_bias,) = autocast_lower(relative_bias)
    q, k, v = operand_shapes(_OP, query, key, value, 3)
    for name, x, shape in (("query", query, q), ("key", key, k), ("value", value, v)):
        if len(shape) != 3:
            raise invalid(_OP, name, "have the shape (tokens, heads, width)", x)
        if shape[1] != q[1]:
            if not enable_gqa and shape[1] != 1:
                raise invalid(_OP, name, f"have query's {q[1]} heads, unless enable_gqa is set", x)
            check_groups(_OP, name, x, shape[1], q[1])
    if k[0] != v[0]:
        raise invalid(_OP, "value", f"have key's {k[0]} tokens", value)
    _check_layout("cu_seq_q", cu_seq_q, "max_q", max_q)
    _check_layout("cu_seq_k", cu_seq_k, "max_k", max_k)
    if cu_seq_k.shape != cu_seq_q.shape:
        raise invalid(_OP, "cu_seq_k", f"have cu_seq_q's {cu_seq_q.numel()} entries", cu_seq_k)
    if relative_bias is not None:
        table = (q[1], max(0, max_q + max_k - 1))
        if (
            not isinstance(relative_bias, Tensor)
            or relative_bias.shape != table
            or relative_bias.dtype not in (torch.float32, query.dtype)
        ):
            requirement = f"be a torch.float32 or {query.dtype} tensor of shape {table}"
            raise invalid(_OP, "relative_bias", requirement, relative_bias)
    key, value = with_equal_heads(key, value, q[1])
    check_dropout(_OP, dropout_p)
    return _varlen_attention.run(
        query,
        key,
        value,
        relative_bias,
        cu_seq_q,
        cu_seq_k,
        None,
        max_q,
        max_k,
        scale,
        is_causal,
        dropout_p,
        *checked_window(_OP, window_size),
    )[0]


def _check_layout(name: str, cu_seq: Tensor, max_name: str, longest: int) -> None:
    if not (
        isinstance(cu_seq, Tensor)
        and cu_seq.dtype in (torch.int32, torch.int64)
        and cu_seq.dim() == 1
        and cu_seq.numel() > 0
    ):
        raise invalid(_OP, name, "be an int32 or int64 vector of offsets", cu_seq)
    if not isinstance(longest, (int, torch.SymInt)) or longest < 0:
        raise invalid(_OP, max_name, "be an int, and not negative", longest)


def _check_offsets(args: tuple[Any, ...]) -> None:
    """What the CPU kernel's binding checks. On a GPU that would synchronise, so kernels clamp."""
    for name, x, cu_seq, longest in (
        ("cu_seq_q", args[0], args[4], args[7]),
        ("cu_seq_k", args[1], args[5], args[8]),
    ):
        if not cu_seq.is_cpu or type(cu_seq) is not Tensor or torch.compiler.is_compiling():
            continue
        steps = cu_seq.diff()
        if cu_seq[0] != 0 or cu_seq[-1] != x.shape[0] or ((steps < 0) | (steps > longest)).any():
            requirement = f"rise from 0 to {x.shape[0]} tokens by 0 to {longest} a step"
            raise invalid(_OP, name, requirement, str(cu_seq))


class _VarlenAttention(Attention):
    def reference(self, *args: Any) -> Tensors:
        _check_offsets(args)
        resolved: Any = *args[:9], scale_for(args[0], args[9]), *args[10:]
        return (reference.varlen_attention(*resolved),)

    def on_torch(self, *args: Any) -> Tensors:
        _check_offsets(args)
        options = *args[7:9], scale_for(args[0], args[9]), *args[10:]
        return (torch_ops.varlen_attention(*args[:6], *options),)

    def table_entry(self, args: Sequence[Any], is_traced: bool = False) -> tuple[str, str]:
        query, key, _, table, cu_seq_q = args[:5]
        count = cu_seq_q.shape[0] - 1
        if not (is_traced or table is not None) and torch_ops.has_one_length(
            query, key, count, *args[7:9]
        ):
            return super().table_entry(args)
        return Op.table_entry(self, args, is_traced)

    def sample(self, args: Sequence[Any], backend: str) -> samples.Sample:
        query, key, value, table, cu_seq_q, cu_seq_k = args[:6]
        max_q = 1 if samples.static(args[7]) == 1 else SAMPLE_QUERIES
        tensors = [
            samples.like(
                x, n + (n + 1) // 2, samples.static(x.shape[1]), samples.static(x.shape[2])
            )
            for x, n in ((query, max_q), (key, SAMPLE_KEYS), (value, SAMPLE_KEYS))
        ]
        bias = samples.like(table, samples.static(query.shape[1]), max_q + SAMPLE_KEYS - 1)
        layout = samples.offsets(cu_seq_q, max_q), samples.offsets(cu_seq_k, SAMPLE_KEYS)
        p = samples.dropout(args[11])
        operands = *tensors, bias, *layout, samples.seed(p)
        return samples.Sample(
            operands, (max_q, SAMPLE_KEYS, None, args[10], p, *samples.window(args[12:]))
        )

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        if kernels is not cpu:
            _check_offsets(args)
        return super().forward(kernels, training, *args)


_varlen_attention = _VarlenAttention(_OP)
