"""Flash attention's backward. With P the probabilities, and delta each query's sum of P dP:

    dV = P^T dO    dP = dO V^T    dS = P (dP - delta)    dQ = dS K    dK = dS^T Q

Queries, keys and the bias each have a kernel that recomputes P. Every result then has one writer,
so there are no atomics and the bits repeat.
"""

import triton
import triton.language as tl

from fusedformer.triton.attention_scores import (
    UNSPECIALIZED,
    Place,
    dropped,
    key_range,
    locate,
    per_key,
    per_query,
    power,
    query_range,
    read,
    row_products,
    scores_from,
    write,
)
from fusedformer.triton.launch import Bundle, Float, Int, Pointer, Tile
from fusedformer.triton.softmax import normalizer, shift_for


@triton.jit
def _row_terms(
    stats: Pointer, place: Place, queries: Tile, C: tl.constexpr
) -> tuple[Tile, Tile, Tile]:
    """What to subtract from scores, and what to multiply their exponentials by for P and for dS."""
    at, inside = stats + (place.flat_query + queries) * 2, queries < place.query_count
    total = tl.load(at + 1, inside, other=0.0)
    factor = normalizer(total)
    # For a lone key dP - delta is zero, but would be left with the rounding of two different sums.
    return (
        shift_for(tl.load(at, inside, other=0.0)),
        factor,
        tl.where(total <= C.lone_sum, 0.0, factor),
    )


@triton.jit
def _tile(
    q: Tile,
    grad: Tile,
    k: Tile,
    v: Tile,
    bias: Pointer,
    dropout: Bundle,
    place: Place,
    queries: Tile,
    keys: Tile,
    shift: Tile,
    scale: Float,
    EDGE: tl.constexpr,
    C: tl.constexpr,
) -> tuple[Tile, Tile]:
    """The unnormalised probabilities, and dP."""
    products = row_products(q, k, C)
    scores = scores_from(products, bias, place, queries[:, None], keys[None, :], scale, EDGE, C)
    grad_weights = row_products(grad, v, C)
    return power(scores - shift, C), dropped(
        grad_weights, dropout, place, queries[:, None], keys[None, :]
    )


@triton.jit(do_not_specialize=UNSPECIALIZED)
def queries_kernel(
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
    grad_out: Bundle,
    stats: Pointer,
    deltas: Pointer,
    out: Bundle,
    grad_query: Bundle,
    C: tl.constexpr,
) -> None:
    """Stores delta, for the other two kernels, and dQ. Delta is dO . O, or without `out` is summed
    over the keys, which is free of the rounding in a half-precision O."""
    parts = tl.cdiv(max_q, C.rows)
    flat_head, first_query = (
        tl.program_id(0) // parts,
        (parts - 1 - tl.program_id(0) % parts) * C.rows,
    )
    sizes = (max_q, max_k, total_q, total_k, bias_sample, bias_head, bias_query)
    place = locate(cu_seq_q, cu_seq_k, sizes, flat_head // C.heads, flat_head % C.heads, C)
    begin, whole, end = key_range(bias, place, first_query, first_query * 0, place.key_count, C)
    queries = first_query + tl.arange(0, C.rows)
    q, grad = (
        read(per_query(query, place, queries, False, C)),
        read(per_query(grad_out, place, queries, True, C)),
    )
    shift, factor, grad_factor = _row_terms(stats, place, queries[:, None], C)

    if out is not None:
        delta = tl.sum(
            grad.to(tl.float32) * read(per_query(out, place, queries, True, C)).to(tl.float32), 1
        )
    else:
        delta = tl.zeros((C.rows,), tl.float32)
        for first_key in range(begin, end, C.cols):
            keys = first_key // C.cols * C.cols + tl.arange(0, C.cols)
            k, v = (
                read(per_key(key, place, keys, False, C)),
                read(per_key(value, place, keys, True, C)),
            )
            weights, grad_weights = _tile(
                q, grad, k, v, bias, dropout, place, queries, keys, shift, scale, True, C
            )
            delta += tl.sum(weights * factor * grad_weights, 1)
    tl.store(deltas + place.flat_query + queries, delta, queries < place.query_count)

    if grad_query is not None:
        total = tl.zeros((C.rows, C.padded_width), tl.float32)
        # A row of dS sums to zero, but for rounding, which an offset in the keys would multiply.
        # In float32 that shows, so what is left of the sum is taken out again at the mean key.
        mean_key, left_over = tl.zeros_like(total), tl.zeros((C.rows,), tl.float32)
        for edge in tl.static_range(2):
            for first_key in range(whole if edge else begin, end if edge else whole, C.cols):
                keys = first_key // C.cols * C.cols + tl.arange(0, C.cols)
                k, v = (
                    read(per_key(key, place, keys, False, C)),
                    read(per_key(value, place, keys, True, C)),
                )
                weights, grad_weights = _tile(
                    q, grad, k, v, bias, dropout, place, queries, keys, shift, scale, edge, C
                )
                grad_scores = weights * grad_factor * (grad_weights - delta[:, None])
                if k.dtype != tl.float32:
                    total = tl.dot(grad_scores.to(k.dtype), k, total, input_precision=C.precision)
                else:
                    # A run of its own for each tile. Triton would make an addition one long chain.
                    total -= tl.dot(-grad_scores, k, input_precision=C.precision)
                    mean_key = tl.dot(weights * factor, k, mean_key, input_precision=C.precision)
                    left_over += tl.sum(grad_scores, 1)
        if q.dtype == tl.float32:
            total -= left_over[:, None] * mean_key
        write(per_query(grad_query, place, queries, False, C), total * scale)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def keys_kernel(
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
    grad_out: Bundle,
    stats: Pointer,
    deltas: Pointer,
    grad_key: Bundle,
    grad_value: Bundle,
    C: tl.constexpr,
) -> None:
    """dK and dV for a tile of keys, over every query head that shares them. Tiles are transposed:
    a key past the end then spoils only its own row, which is not stored."""
    parts = tl.cdiv(max_k, C.cols)
    first_key, first_head = (
        tl.program_id(0) % parts * C.cols,
        (tl.program_id(0) // parts).to(tl.int64) * C.group,
    )
    sizes = (max_q, max_k, total_q, total_k, bias_sample, bias_head, bias_query)
    shared = locate(cu_seq_q, cu_seq_k, sizes, first_head // C.heads, first_head % C.heads, C)
    keys = first_key + tl.arange(0, C.cols)
    k, v = read(per_key(key, shared, keys, False, C)), read(per_key(value, shared, keys, True, C))
    key_total = tl.zeros((C.cols, C.padded_width), tl.float32)
    value_total = tl.zeros((C.cols, C.padded_value_width), tl.float32)
    for member in range(C.group):
        place = locate(
            cu_seq_q, cu_seq_k, sizes, first_head // C.heads, first_head % C.heads + member, C
        )
        begin, whole, end = query_range(bias, place, first_key, C)
        for edge in tl.static_range(2 if C.causal or C.windowed else 1):
            for first_query in range(begin if edge else whole, whole if edge else end, C.rows):
                queries = first_query + tl.arange(0, C.rows)
                q = read(per_query(query, place, queries, False, C))
                grad = read(per_query(grad_out, place, queries, True, C))
                across, down = queries[None, :], keys[:, None]
                shift, factor, grad_factor = _row_terms(stats, place, across, C)
                products = row_products(k, q, C)
                scores = scores_from(products, bias, place, across, down, scale, edge, C)
                if (
                    C.bias == "keys"
                ):  # which, unlike the others, is not zero for a query past the end
                    scores = tl.where(across < place.query_count, scores, 0.0)
                weights = power(scores - shift, C)
                if grad_value is not None:
                    used = dropped(weights * factor, dropout, place, across, down)
                    value_total = tl.dot(
                        used.to(v.dtype), grad, value_total, input_precision=C.precision
                    )
                if grad_key is not None:
                    grad_weights = dropped(row_products(v, grad, C), dropout, place, across, down)
                    delta = tl.load(
                        deltas + place.flat_query + across, across < place.query_count, other=0.0
                    )
                    grad_scores = weights * grad_factor * (grad_weights - delta)
                    key_total = tl.dot(
                        grad_scores.to(k.dtype), q, key_total, input_precision=C.precision
                    )
    if grad_key is not None:
        write(per_key(grad_key, shared, keys, False, C), key_total * scale)
    if grad_value is not None:
        write(per_key(grad_value, shared, keys, True, C), value_total)


@triton.jit(
    do_not_specialize=[
        *UNSPECIALIZED,
        "sequences",
        "own_samples",
        "own_heads",
        "parts",
        "sum_rows",
        "sum_cols",
    ]
)
def bias_kernel(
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
    grad_out: Bundle,
    stats: Pointer,
    deltas: Pointer,
    sums: Pointer,
    sequences: Int,
    own_samples: Int,
    own_heads: Int,
    parts: Int,
    sum_rows: Int,
    sum_cols: Int,
    C: tl.constexpr,
) -> None:
    """Adds up every tile of dS that falls on the same part of the bias: across the samples and
    heads that share it, and down a column of tiles ("keys") or a diagonal of them ("relative").
    `sums` is (own_samples, own_heads, sum_rows, sum_cols), and the launcher folds its rows.
    Tiles must be square."""
    part, owner = tl.program_id(0) % parts, tl.program_id(0) // parts
    down, across = tl.cdiv(max_q, C.rows), tl.cdiv(max_k, C.cols)
    if C.bias == "matrix":
        query_tile, key_tile, steps = part // across, part % across, 1
    elif C.bias == "keys":
        query_tile, key_tile, steps = part * 0, part, down
    else:
        query_tile, key_tile, steps = (
            tl.maximum(down - 1 - part, 0),
            tl.maximum(part - down + 1, 0),
            down,
        )
    sizes = (max_q, max_k, total_q, total_k, bias_sample, bias_head, bias_query)
    total = tl.zeros((C.rows, C.cols), tl.float32)
    for sequence in range(owner // own_heads, sequences, own_samples):
        for head in range(owner % own_heads, C.heads, own_heads):
            place = locate(cu_seq_q, cu_seq_k, sizes, sequence, head, C)
            count = tl.minimum(steps, tl.cdiv(place.query_count, C.rows) - query_tile)
            if C.bias == "relative":
                count = tl.minimum(count, tl.cdiv(place.key_count, C.cols) - key_tile)
            for step in range(count):
                queries = (query_tile + step) * C.rows + tl.arange(0, C.rows)
                keys = (key_tile + (step if C.bias == "relative" else 0)) * C.cols + tl.arange(
                    0, C.cols
                )
                q, grad = (
                    read(per_query(query, place, queries, False, C)),
                    read(per_query(grad_out, place, queries, True, C)),
                )
                k, v = (
                    read(per_key(key, place, keys, False, C)),
                    read(per_key(value, place, keys, True, C)),
                )
                shift, _, grad_factor = _row_terms(stats, place, queries[:, None], C)
                weights, grad_weights = _tile(
                    q, grad, k, v, bias, dropout, place, queries, keys, shift, scale, True, C
                )
                inside = queries[:, None] < place.query_count
                delta = tl.load(deltas + place.flat_query + queries[:, None], inside, other=0.0)
                total += tl.where(inside, weights * grad_factor * (grad_weights - delta), 0.0)

    row = tl.arange(0, C.rows)[:, None]
    col = (key_tile * C.cols + tl.arange(0, C.cols))[None, :]
    if C.bias == "relative":
        col = col - (query_tile * C.rows + row) + max_q - 1
    elif C.bias == "matrix":
        row += query_tile * C.rows
    at = sums + (owner.to(tl.int64) * sum_rows + row) * sum_cols + col
    tl.store(at, total, (row < sum_rows) & (col >= 0) & (col < sum_cols))
