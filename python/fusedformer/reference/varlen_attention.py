import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.reference.attention import attention
from fusedformer.reference.precision import widened
from fusedformer.reference.window import packed_shift, with_window


def positions(cu_seq: Tensor, longest: int, tokens: int) -> Tensor:
    """(sequences, longest) indices into the packed tokens, with `tokens` standing for padding."""
    cu_seq = cu_seq.long().clamp(0, tokens)
    index = cu_seq[:-1, None] + torch.arange(longest, device=cu_seq.device)
    return index.masked_fill(index >= cu_seq[1:, None], tokens)


def score_bias(table: Tensor, max_q: int, max_k: int) -> Tensor:
    """A table of relative positions as (heads, queries, keys)."""
    query_index, key_index = (torch.arange(n, device=table.device) for n in (max_q, max_k))
    return table[:, key_index - query_index[:, None] + max_q - 1]


def padded(x: Tensor, at: Tensor) -> Tensor:
    """(sequences, heads, longest, width), with zeros for padding."""
    rows = F.pad(x, (0, 0, 0, 0, 0, 1)).index_select(0, at.flatten())
    return rows.unflatten(0, at.shape).transpose(1, 2)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    relative_bias: Tensor | None,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    seed: Tensor | None,
    max_q: int,
    max_k: int,
    scale: float,
    is_causal: bool,
    dropout_p: float,
    left: int,
    right: int,
) -> Tensor:
    """Pads, attends and packs again, without reading a value back from the device."""
    tokens, heads = query.shape[:2]
    queries = positions(cu_seq_q, max_q, tokens)
    keys = positions(cu_seq_k, max_k, key.shape[0])
    mask = (keys < key.shape[0])[:, None, None, :]
    if relative_bias is not None:
        mask = torch.where(mask, score_bias(widened(relative_bias), max_q, max_k), -torch.inf)
    dropout_rows = torch.arange(heads, device=query.device)[:, None] * tokens + queries[:, None, :]
    out = attention(
        padded(query, queries),
        padded(key, keys),
        padded(value, keys),
        with_window(mask, (left, right), max_q, max_k, query, packed_shift(cu_seq_q, cu_seq_k)),
        seed,
        scale,
        is_causal,
        dropout_p,
        dropout_rows,
    )
    packed = out.new_zeros(tokens + 1, heads, value.shape[-1])
    return packed.index_put((queries,), out.transpose(1, 2))[:tokens]
