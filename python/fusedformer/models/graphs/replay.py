"""Replaying an encoder's layers from a graph, where that gives what running them gives."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.backends.private_ops import private_op
from fusedformer.layers.chain import Chain
from fusedformer.layers.context import Context, Mask, Pool
from fusedformer.layers.packing import Packing, can_pack
from fusedformer.models.graphs import cache
from fusedformer.models.graphs.buckets import place
from fusedformer.ops import tracing

# Assigning to a weight's `data` changes this. New values at its address need no new graph.
hash_of_places = private_op("hash_of_places")
# Set while the model around an encoder is run for a graph of its own.
in_whole_model = ContextVar("in a whole model's graph", default=False)


def settings() -> tuple[Any, ...]:
    return backends.forced, backends.uses_hopper, torch.backends.cuda.matmul.fp32_precision


def can_replay(x: Tensor) -> bool:
    """Autocast's copies of the weights would not outlive the call, and modes must see every op."""
    return (
        can_pack(x)
        and cache.Recorder.serves(x.device)
        and not torch.is_grad_enabled()
        and not torch._C._is_any_autocast_enabled()
        and tracing.active() is None
        and not in_whole_model.get()
    )


def replay(
    graphs: cache.Graphs,
    chain: Chain,
    x: Tensor,
    packing: Packing,
    pools: Pool | None,
    relative_bias: Callable[[int], Tensor | None],
) -> Tensor | None:
    """The last layer's output, or None if this call has no graph."""
    # A replay runs no Python: no adapter, no hook that gathers weights, and no dropout.
    weights, lengths = chain.weights(), packing.lengths()
    if weights is None or lengths is None or (placement := place(lengths)) is None:
        return None
    bucket, offsets, first = placement
    tokens, table = packing.pack(x)[0], relative_bias(bucket.longest)
    rows = slice(first, first + len(lengths)) if pools else slice(len(tokens))
    inputs = [tokens, torch.tensor(offsets, dtype=torch.int32, device="cpu")]

    def run_layers(tokens: Tensor, cu_seq: Tensor, table: Tensor | None = None) -> Tensor:
        own = packing.with_offsets(cu_seq, bucket.longest)
        return chain.run(tokens[None], Context(Mask(table), own, packs_attention=True), pools)[0]

    out = graphs.run(
        hash_of_places(weights),
        (bucket, pools, settings(), tokens.dtype, tokens.device, tokens.shape[-1]),
        inputs if table is None else [*inputs, table],
        bucket.tokens,
        run_layers,
        lambda out: out[rows].clone(),
    )
    if out is None:
        return None
    return out[:, None] if pools else packing.unpack(out[None])
