"""DeBERTa's attention, whose bias depends on the queries and the keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.context import Distances
from fusedformer.layers.description import Attention, Projection


def queries_and_bias(
    query: Tensor,
    key: Tensor,
    visible: Tensor,
    distances: Distances | None,
    body: Attention,
    project: Callable[[Projection], Tensor],
) -> tuple[Tensor, Tensor]:
    """For (samples, heads, tokens, size). `project` applies a leaf to the distances' embeddings."""
    parts: Any = body.disentangled
    # A hidden score is replaced, not lowered. So a query that sees no key weighs all keys alike,
    # and passes no gradient through its scores.
    query = torch.where(visible.any(-1, keepdim=True), query, 0)

    def scores(x: Tensor, leaf: Projection, rows: Tensor) -> Tensor:
        table = (project(leaf) * body.scale).unflatten(-1, (-1, body.head_size)).permute(1, 2, 0)
        # One product for each head, so that the table is not repeated for each sample.
        products = torch.bmm(x.transpose(0, 1).flatten(1, 2), table)
        products = products.unflatten(1, (len(x), x.shape[2])).transpose(0, 1)
        return products.gather(-1, rows.expand(*x.shape[:3], -1))

    terms = []
    if distances is not None and parts.keys is not None:
        terms.append(scores(query, parts.keys, distances.for_queries))
    if distances is not None and parts.queries is not None:
        terms.append(scores(key, parts.queries, distances.for_keys.t()).mT)
    bias = sum(terms[1:], terms[0]) if terms else query.new_zeros(())
    return query, torch.where(visible, bias, torch.finfo(bias.dtype).min)
