"""Flash attention's forward, for dense and packed input."""

import triton
import triton.language as tl

from fusedformer.triton.attention_scores import (
    UNSPECIALIZED,
    dropped,
    key_range,
    locate,
    per_key,
    per_query,
    power,
    read,
    row_products,
    scores_from,
    write,
)
from fusedformer.triton.launch import Bundle, Float, Int, Pointer
from fusedformer.triton.softmax import normalizer, shift_for


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "parts"])
def forward_kernel(
    query: Bundle,
    key: Bundle,
    value: Bundle,
    bias: Pointer,
    cu_seq_q: Pointer,
    cu_seq_k: Pointer,
    dropout: Bundle,
    scale: Float,
    max_q: Int,
    max_k: Int,
    total_q: Int,
    total_k: Int,
    bias_sample: Int,
    bias_head: Int,
    bias_query: Int,
    out: Bundle,
    stats: Pointer,
    pieces: Pointer,
    parts: Int,
    C: tl.constexpr,
) -> None:
    """A head is cut into `parts` tiles of queries. With `pieces` it has one query, and is cut into
    shares of keys instead, whose unnormalised results `combine_kernel` joins."""
    part, flat_head = tl.program_id(0) % parts, tl.program_id(0) // parts
    sizes = (max_q, max_k, total_q, total_k, bias_sample, bias_head, bias_query)
    place = locate(cu_seq_q, cu_seq_k, sizes, flat_head // C.heads, flat_head % C.heads, C)
    if pieces is None:
        first_query = (parts - 1 - part) * C.rows  # the longest causal rows start first
        begin, whole, end = key_range(bias, place, first_query, part * 0, place.key_count, C)
    else:
        first_query, share = part * 0, tl.cdiv(place.key_count, parts * C.cols) * C.cols
        begin, whole, end = key_range(bias, place, first_query, part * share, (part + 1) * share, C)

    queries = first_query + tl.arange(0, C.rows)
    q = read(per_query(query, place, queries, False, C))
    largest = tl.full((C.rows,), -float("inf"), tl.float32)
    total = tl.zeros((C.rows,), tl.float32)
    gathered = tl.zeros((C.rows, C.padded_value_width), tl.float32)
    for edge in tl.static_range(2):
        for first_key in range(whole if edge else begin, end if edge else whole, C.cols):
            keys = first_key // C.cols * C.cols + tl.arange(0, C.cols)
            k = read(per_key(key, place, keys, False, C))
            products = row_products(q, k, C)
            scores = scores_from(
                products, bias, place, queries[:, None], keys[None, :], scale, edge, C
            )
            grown = tl.maximum(largest, tl.max(scores, 1))
            shift = shift_for(grown)
            weights, correction = power(scores - shift[:, None], C), power(largest - shift, C)
            largest, total = grown, total * correction + tl.sum(weights, 1)
            weights = dropped(weights, dropout, place, queries[:, None], keys[None, :])
            v = read(per_key(value, place, keys, True, C))
            gathered = tl.dot(
                weights.to(v.dtype), v, gathered * correction[:, None], input_precision=C.precision
            )

    if pieces is None:
        write(per_query(out, place, queries, True, C), gathered * normalizer(total)[:, None])
        if stats is not None:
            # Stored apart: one log-sum-exp would lose the sum beside a score of finfo.min.
            tl.store(stats + (place.flat_query + queries) * 2, largest, queries < place.query_count)
            tl.store(
                stats + (place.flat_query + queries) * 2 + 1, total, queries < place.query_count
            )
    else:
        piece = pieces + tl.program_id(0).to(tl.int64) * (C.padded_value_width + 4) + queries * 0
        tl.store(piece, largest, queries == 0)
        tl.store(piece + 1, total, queries == 0)
        lanes = tl.arange(0, C.padded_value_width)[None, :]
        tl.store(piece[:, None] + 4 + lanes, gathered, queries[:, None] == 0)


@triton.jit(do_not_specialize=["total_q", "parts"])
def combine_kernel(
    pieces: Pointer,
    cu_seq_q: Pointer,
    out: Bundle,
    stats: Pointer,
    total_q: Int,
    parts: Int,
    MOST: tl.constexpr,
    C: tl.constexpr,
) -> None:
    flat_head = tl.program_id(0)
    zero = flat_head * 0
    sizes = (zero + 1, zero, total_q, zero, zero, zero, zero)
    place = locate(cu_seq_q, None, sizes, flat_head // C.heads, flat_head % C.heads, C)
    part = tl.arange(0, MOST)[:, None]
    piece = pieces + (flat_head.to(tl.int64) * parts + part) * (C.padded_value_width + 4)
    each_largest = tl.load(piece, part < parts, other=-float("inf"))
    largest = tl.max(each_largest, 0)
    factors = power(each_largest - shift_for(largest), C)
    total = tl.sum(tl.load(piece + 1, part < parts, other=0.0) * factors, 0)
    gathered = tl.load(
        piece + 4 + tl.arange(0, C.padded_value_width)[None, :], part < parts, other=0.0
    )
    only = tl.arange(0, 1)
    write(
        per_query(out, place, only, True, C),
        tl.sum(gathered * factors, 0, keep_dims=True) * normalizer(total),
    )
    if stats is not None:
        tl.store(stats + (place.flat_query + only) * 2, largest, only < place.query_count)
        tl.store(stats + (place.flat_query + only) * 2 + 1, total, only < place.query_count)
