"""The order of a layer's steps. csrc/common/layers.h has the same order for the one-call loop."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.context import Context
from fusedformer.layers.description import Attention, FeedForward, Layer, OpaqueAttention
from fusedformer.layers.steps import Steps


def execute(layer: Layer, x: Tensor, context: Context, steps: Steps) -> Tensor:
    # A pre-norm sublayer's addition waits, to be fused with the next sublayer's norm.
    waiting: Any = None
    for sublayer in layer.sublayers:
        body, dropout, norm_before, norm_after, clamp, branch_norm, scale = sublayer
        if norm_before is None:
            normed = x = x if waiting is None else steps.add(waiting[0], x, waiting[1])
        elif waiting is None:
            normed = steps.add_norm(x, None, 0.0, norm_before)
        else:
            normed, x = steps.add_norm_and_sum(waiting[0], x, waiting[1], norm_before)

        if isinstance(body, FeedForward):
            branch = _feed_forward(body, normed, context, steps)
        elif isinstance(body, OpaqueAttention):
            source = context.memory if body.reads_memory else normed
            keywords = context.mask_for(body.reads_memory).keywords or {}
            branch = body.module.module(normed, source, source, need_weights=False, **keywords)[0]
        else:
            source = context.memory if body.reads_memory else normed
            branch = _attention(body, normed, source, context, steps)
            x = steps.pool(x, context) if context.pools else x

        if branch_norm is not None:
            branch = steps.add_norm(branch, None, 0.0, branch_norm)
        if scale is not None:
            branch = steps.scale(branch, scale)
        waiting, clamps = None, clamp is not None and x.dtype is torch.float16
        if norm_after is not None:
            x = steps.add_norm(branch, x, dropout, norm_after)
        elif clamps or sublayer is layer.sublayers[-1]:
            x = steps.add(branch, x, dropout)
        else:
            waiting = branch, dropout
        if clamps and clamp is not None and x.dtype is torch.float16:
            x = clamp(x)
    return x


def _attention(body: Attention, x: Tensor, source: Any, context: Context, steps: Steps) -> Tensor:
    """Queries from `x`, and keys and values from `source`."""
    first, *others = body.projections
    stored = context.cache.stored(body) if context.cache is not None else None
    if stored is not None:
        out = steps.attend_to(steps.project(x, first), *stored, body, context)
        return steps.project(out, body.output)
    if source is x and not context.pools:
        projected = steps.project_all(x, body.projections)
    elif others:
        queries = steps.pool(x, context) if context.pools else x
        projected = [steps.project(queries, first), *steps.project_all(source, others)]
    else:  # one product yields all three, so the queries are pooled after it
        query, key, value = steps.separate([steps.project(x, first)])
        projected = steps.pool(query, context), key, value
    if (angles := context.mask_for(body.reads_memory).angles) is not None:
        query, key, value = steps.separate(projected)
        query = steps.rotate(query, context.query_angles() or angles, body.query_norm)
        projected = query, steps.rotate(key, angles, body.key_norm), value
    return steps.project(steps.attend(projected, body, context), body.output)


def _feed_forward(body: FeedForward, x: Tensor, context: Context, steps: Steps) -> Tensor:
    if body.chunk_size <= 0:
        return steps.feed_forward(x, body)
    samples = x.shape[0] if context.packing is None else context.packing.samples
    chunks = x.reshape(1, -1, x.shape[-1]).split(max(1, body.chunk_size * samples), 1)
    return torch.cat([steps.feed_forward(chunk, body) for chunk in chunks], 1).view(x.shape)
