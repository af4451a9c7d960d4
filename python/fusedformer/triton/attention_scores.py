"""What the attention kernels share: finding a sequence, and a tile of its scores.

`queries` and `keys` are positions within a sequence. They come shaped to broadcast against each
other, one way round or the other, so the same code serves a tile and its transpose.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedformer.triton.dropout import keep_factor
from fusedformer.triton.launch import Bundle, Float, Int, Pointer, Tile

# The arguments that follow the batch or the length.
UNSPECIALIZED = ["max_q", "max_k", "total_q", "total_k", "bias_sample", "bias_head", "bias_query"]


class Config(NamedTuple):
    rows: int  # queries in a tile
    cols: int  # keys in a tile
    heads: int
    group: int  # query heads that share a key head
    width: int
    padded_width: int
    value_width: int
    padded_value_width: int
    causal: bool
    windowed: bool
    # The window's reach, or -1. A model has one window, so it is worth a compilation.
    left: int
    right: int
    # "keys": the same for every query. "matrix": rows that start on 16 elements and are padded to
    # them. "relative": a table, read at key - query.
    bias: str | None
    precision: str
    # A query whose sum of exponentials is no more than this has all its weight on one key.
    lone_sum: float


class Place(NamedTuple):
    """Where one head of one sequence lies."""

    sample: Int  # 0 in packed input
    head: Int
    query_start: Int  # the first token, which is 0 in dense input
    key_start: Int
    query_count: Int
    key_count: Int
    flat_query: Int  # the first query's number among all heads', for dropout and the statistics
    bias_start: Int
    bias_stride: Int  # from one query to the next


@triton.jit
def _span(cu_seq: Pointer, sequence: Int, longest: Int, total: Int) -> tuple[Int, Int]:
    """A sequence's first token and length. Offsets are clamped, so bad ones stay in bounds."""
    if cu_seq is None:
        start, length = sequence * 0, longest
    else:
        start = tl.minimum(tl.maximum(tl.load(cu_seq + sequence).to(tl.int64), 0), total)
        end = tl.minimum(tl.load(cu_seq + sequence + 1).to(tl.int64), total)
        length = tl.minimum(tl.maximum(end - start, 0), longest).to(longest.dtype)
    return start, length


@triton.jit
def locate(
    cu_seq_q: Pointer, cu_seq_k: Pointer, sizes: Bundle, sequence: Int, head: Int, C: tl.constexpr
) -> Place:
    max_q, max_k, total_q, total_k, bias_sample, bias_head, bias_query = sizes
    sequence, head = tl.cast(sequence, tl.int64), tl.cast(head, tl.int64)
    query_start, query_count = _span(cu_seq_q, sequence, max_q, total_q)
    key_start, key_count = _span(cu_seq_k, sequence, max_k, total_k)
    sample = sequence if cu_seq_q is None else sequence * 0
    bias_start = sample * bias_sample + head * bias_head
    if C.bias == "matrix":  # changes nothing, and shows the compiler that it can use wide loads
        bias_start, bias_query = bias_start // 16 * 16, bias_query // 16 * 16
    elif C.bias == "relative":
        bias_start += max_q - 1
    return Place(
        sample=sample,
        head=head,
        query_start=query_start,
        key_start=key_start,
        query_count=query_count,
        key_count=key_count,
        flat_query=(sample * C.heads + head) * total_q + query_start,
        bias_start=bias_start,
        bias_stride=bias_query,
    )


@triton.jit
def _addresses(
    tensor: Bundle,
    sample: Int,
    head: Int,
    tokens: Tile,
    count: Int,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    first: Int,
) -> tuple[Tile, Tile]:
    pointer, sample_stride, head_stride, token_stride = tensor
    lanes = tl.arange(0, PADDED)[None, :]
    inside = tokens[:, None] < count
    if WIDTH < PADDED:
        inside = inside & (lanes < WIDTH)
    start = pointer + sample * sample_stride + head * head_stride + first * token_stride
    return start + tokens[:, None].to(tl.int64) * token_stride + lanes, inside


@triton.jit
def per_query(
    tensor: Bundle, place: Place, queries: Tile, VALUES: tl.constexpr, C: tl.constexpr
) -> tuple[Tile, Tile]:
    """Addresses, and which exist, in a tensor as wide as the values or else as the keys."""
    return _addresses(
        tensor,
        place.sample,
        place.head,
        queries,
        place.query_count,
        C.value_width if VALUES else C.width,
        C.padded_value_width if VALUES else C.padded_width,
        place.query_start,
    )


@triton.jit
def per_key(
    tensor: Bundle, place: Place, keys: Tile, VALUES: tl.constexpr, C: tl.constexpr
) -> tuple[Tile, Tile]:
    return _addresses(
        tensor,
        place.sample,
        place.head // C.group,
        keys,
        place.key_count,
        C.value_width if VALUES else C.width,
        C.padded_value_width if VALUES else C.padded_width,
        place.key_start,
    )


@triton.jit
def read(tile: Bundle) -> Tile:
    return tl.load(tile[0], tile[1], other=0.0)


@triton.jit
def write(tile: Bundle, values: Tile) -> None:
    tl.store(tile[0], values, tile[1])


@triton.jit
def _load_bias(bias: Pointer, place: Place, queries: Tile, keys: Tile, C: tl.constexpr) -> Tile:
    key_count = place.key_count
    if C.bias == "keys":
        values = tl.load(bias + place.bias_start + keys, keys < key_count, other=0)
    else:
        if C.bias == "matrix":
            at = bias + place.bias_start + queries.to(tl.int64) * place.bias_stride + keys
            key_count = tl.cdiv(key_count, 16) * 16
        else:
            at = bias + place.bias_start + (keys - queries)
        values = tl.load(at, (queries < place.query_count) & (keys < key_count), other=0)
    return (
        tl.where(values != 0, 0.0, -float("inf"))
        if values.dtype == tl.uint8
        else values.to(tl.float32)
    )


@triton.jit
def _is_hidden(
    bias: Pointer, place: Place, first_query: Int, first_key: Int, C: tl.constexpr
) -> Int:
    queries = (first_query + tl.arange(0, C.rows))[:, None]
    keys = (first_key // C.cols * C.cols + tl.arange(0, C.cols))[None, :]
    visible = (_load_bias(bias, place, queries, keys, C) != -float("inf")) & (
        keys < place.key_count
    )
    if C.bias != "keys":
        visible = visible & (queries < place.query_count)
    return tl.max(visible.to(tl.int32)) == 0


@triton.jit
def _band(place: Place, C: tl.constexpr) -> tuple[Int, Int]:
    """A window shows the keys for which key - query is from the first result to the second."""
    shift = place.key_count - place.query_count
    lowest = -place.query_count if C.left < 0 else shift - C.left
    highest = place.key_count if C.right < 0 else shift + C.right
    return lowest, highest


@triton.jit
def key_range(
    bias: Pointer, place: Place, first_query: Int, begin: Int, end: Int, C: tl.constexpr
) -> tuple[Int, Int, Int]:
    """The keys, of [begin, end), that a tile of queries can see, without hidden tiles at either
    end. The middle result is where tiles start to need a mask of their own or the bounds."""
    whole = place.key_count // C.cols * C.cols
    end = tl.minimum(end, tl.where(first_query < place.query_count, place.key_count, 0))
    if C.causal:
        end = tl.minimum(end, first_query + C.rows)
        whole = tl.minimum(whole, first_query // C.cols * C.cols)
    if C.windowed:
        lowest, highest = _band(place, C)
        begin = tl.maximum(begin, tl.maximum(first_query + lowest, 0) // C.cols * C.cols)
        end = tl.minimum(end, tl.maximum(first_query + C.rows + highest, 0))
        whole = whole * 0
    if C.bias == "keys" or C.bias == "matrix":
        while (begin < end) & _is_hidden(bias, place, first_query, begin, C):
            begin += C.cols
        while (begin < end) & _is_hidden(bias, place, first_query, tl.maximum(end - 1, 0), C):
            end = (end - 1) // C.cols * C.cols
    return begin, tl.maximum(begin, tl.minimum(whole, tl.cdiv(end, C.cols) * C.cols)), end


@triton.jit
def query_range(
    bias: Pointer, place: Place, first_key: Int, C: tl.constexpr
) -> tuple[Int, Int, Int]:
    """The same for the queries that can see a tile of keys. The causal mask ends in the middle."""
    begin, end = first_key * 0, tl.where(first_key < place.key_count, place.query_count, 0)
    if C.causal:
        begin = first_key // C.rows * C.rows
    if C.windowed:
        lowest, highest = _band(place, C)
        begin = tl.maximum(begin, tl.maximum(first_key - highest, 0) // C.rows * C.rows)
        end = tl.minimum(end, tl.maximum(first_key + C.cols - lowest, 0))
    if C.bias == "keys":
        end = tl.where(_is_hidden(bias, place, begin, first_key, C), 0, end)
    elif C.bias == "matrix":
        while (begin < end) & _is_hidden(bias, place, begin, first_key, C):
            begin += C.rows
        while (begin < end) & _is_hidden(
            bias, place, tl.maximum(end - 1, 0) // C.rows * C.rows, first_key, C
        ):
            end = (end - 1) // C.rows * C.rows
    whole = begin
    if C.windowed:
        whole = tl.maximum(begin, tl.cdiv(end, C.rows) * C.rows)
    elif C.causal:
        whole = tl.maximum(begin, tl.cdiv(tl.minimum(first_key + C.cols, end), C.rows) * C.rows)
    return begin, whole, end


@triton.jit
def row_products(a: Tile, b: Tile, C: tl.constexpr) -> Tile:
    """a b^T. Long float32 sums go in runs of 64: a straight one has twice the error of a BLAS."""
    if a.dtype == tl.float32 and C.precision == "ieee" and a.shape[1] > 64:
        a = tl.permute(tl.reshape(a, (a.shape[0], a.shape[1] // 64, 64)), (1, 0, 2))
        b = tl.permute(tl.reshape(b, (b.shape[0], b.shape[1] // 64, 64)), (1, 2, 0))
        products = tl.sum(tl.dot(a, b, input_precision="ieee"), 0)
    else:
        products = tl.dot(a, tl.trans(b), input_precision=C.precision)
    return products


@triton.jit
def scores_from(
    products: Tile,
    bias: Pointer,
    place: Place,
    queries: Tile,
    keys: Tile,
    scale: Float,
    EDGE: tl.constexpr,
    C: tl.constexpr,
) -> Tile:
    """In the units of `power`. Only an EDGE tile can cross a mask's edge or the last key."""
    if C.bias is None:
        scores = products * (scale * 1.4426950408889634)
    else:
        scores = products * scale + _load_bias(bias, place, queries, keys, C)
    if EDGE:
        visible = keys < place.key_count
        if C.causal:
            visible = visible & (keys <= queries)
        if C.windowed:
            lowest, highest = _band(place, C)
            visible = visible & (keys >= queries + lowest) & (keys <= queries + highest)
        scores = tl.where(visible, scores, -float("inf"))
    return scores


@triton.jit
def power(x: Tile, C: tl.constexpr) -> Tile:
    """Without a bias, scores carry log2(e) already. A bias of finfo.min would overflow with it."""
    return tl.exp2(x) if C.bias is None else tl.exp(x)


@triton.jit
def dropped(x: Tile, dropout: Bundle, place: Place, queries: Tile, keys: Tile) -> Tile:
    if dropout is not None:
        x *= keep_factor(dropout, place.flat_query + queries, keys)
    return x
