"""Running one or more layers in the quickest way that gives the same result."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.layers.context import Context, Mask, Pool
from fusedformer.layers.description import (
    Adapted,
    Attention,
    FeedForward,
    Head,
    Layer,
    Opaque,
    has_dropout,
    leaves_of,
)
from fusedformer.layers.encoding import Unsupported
from fusedformer.layers.executor import execute
from fusedformer.layers.node import run_as_one_node
from fusedformer.layers.program import Program
from fusedformer.layers.steps import STEPS
from fusedformer.layers.training import TrainedLayer
from fusedformer.ops import tracing


class Chain:
    """Layers that follow each other, with nothing in between that has to see their outputs."""

    def __init__(self, layers: Sequence[Layer], head: Head | None = None) -> None:
        self.layers, self._head = layers, head

    @cached_property
    def _leaves(self) -> list[list[Any]]:
        return [list(leaves_of(layer)) for layer in self.layers]

    @cached_property
    def _attentions(self) -> list[list[Attention]]:
        return [
            [x.body for x in layer.sublayers if isinstance(x.body, Attention)]
            for layer in self.layers
        ]

    @cached_property
    def _has_only_kernels(self) -> list[bool]:
        return [
            not any(isinstance(x, (Adapted, Opaque)) for x in leaves)
            and getattr(layer.sublayers[0].body, "disentangled", None) is None
            for layer, leaves in zip(self.layers, self._leaves, strict=True)
        ]

    @cached_property
    def _suits_one_node(self) -> list[bool]:
        return [
            suits and not self._is_chunked and not any(getattr(x, "is_int8", False) for x in leaves)
            for suits, leaves in zip(self._has_only_kernels, self._leaves, strict=True)
        ]

    @cached_property
    def _has_dropout(self) -> list[bool]:
        return list(map(has_dropout, self.layers))

    @cached_property
    def _clamps(self) -> bool:
        return any(x.clamp is not None for layer in self.layers for x in layer.sublayers)

    @cached_property
    def _is_chunked(self) -> bool:
        bodies = (x.body for layer in self.layers for x in layer.sublayers)
        return any(isinstance(body, FeedForward) and body.chunk_size > 0 for body in bodies)

    @cached_property
    def _program(self) -> Program | None:
        if all(self._has_only_kernels) and not any(self._has_dropout):
            with suppress(Unsupported):
                return Program(self.layers, self._head)
        return None

    @cached_property
    def _trained(self) -> list[TrainedLayer | None]:
        found: list[TrainedLayer | None] = [None] * len(self.layers)
        for index, layer in enumerate(self.layers):
            with suppress(Unsupported):
                found[index] = TrainedLayer(layer)
        return found

    def reads_only_weights(self) -> bool:
        """And so calls no module, and draws no random number."""
        return self._program is not None

    def weights(self) -> list[Tensor] | None:
        """None unless it reads only those."""
        return None if self._program is None else self._program.weights()

    def run(
        self, x: Tensor, context: Context, pools: Pool | None = None, masks: Sequence[Mask] = ()
    ) -> Tensor:
        """With `pools`, the last layer computes one token of each sample. With `masks`, each layer
        has its own in place of the context's."""
        is_plain = tracing.active() is None and self._is_plain(x, context)
        # A CPU's loop has tiles of its own, and never holds all the hidden values.
        program = self._program if is_plain and (x.is_cpu or not self._is_chunked) else None
        if (
            program is not None
            and (out := program.run(x, context, masks or [context.mask], pools)) is not None
        ):
            return out
        for index in range(len(self.layers)):
            context = context._replace(mask=masks[index]) if masks else context
            is_last = index == len(self.layers) - 1
            x = self._run_layer(index, x, context, pools if is_last else None, is_plain)
        if self._head is None:
            return x
        norm, projection = self._head
        return STEPS.project(x if norm is None else STEPS.add_norm(x, None, 0.0, norm), projection)

    def _run_layer(
        self, index: int, x: Tensor, context: Context, pools: Pool | None, is_plain: bool
    ) -> Tensor:
        layer, pooling = self.layers[index], context.pooling(pools) if pools else context
        is_on_gpu = x.is_cuda or backends.forced == "cuda"
        may_train = is_plain and (torch.is_grad_enabled() or self._has_dropout[index])
        if not (may_train or (is_plain and is_on_gpu)):
            return execute(layer, x, pooling, STEPS)
        # transformers makes a cache in training too, unless it is told not to.
        cache, cached = context.cache, [] if context.cache is None else self._attentions[index]
        # The output, and with a cache each attention's keys and values.
        found = None
        if all(cache and cache.is_empty(x) for x in cached):
            found = self._in_one_call(index, x, context, pooling) if is_on_gpu else None
            if found is None and may_train and self._suits_one_node[index]:
                leaves = self._leaves[index]
                found = run_as_one_node(layer, leaves, x, pooling, self._has_dropout[index])
        if found is None:
            return execute(layer, x, pooling, STEPS)
        for body, key, value in zip(cached, found[1::2], found[2::2], strict=True):
            context.extend_cache(body, key, value)
        return found[0]

    def _in_one_call(
        self, index: int, x: Tensor, context: Context, pooling: Context
    ) -> Sequence[Tensor] | None:
        # Only the ops pool. They take the host longer than all of a small batch takes a GPU.
        trained = None if pooling.pools and x.numel() > backends.SMALL else self._trained[index]
        found = None if trained is None else trained.run(x, context)
        return (pooling.pooled(found[0]), *found[1:]) if found and pooling.pools else found

    def _is_plain(self, x: Tensor, context: Context) -> bool:
        packing = context.packing
        return (
            (context.cache is None or packing is None)
            and (packing is None or (context.packs_attention and packing.keys is None))
            and x.dim() == 3
            and (context.memory is None or context.memory.dim() == 3)
            and not (x.dtype is torch.float16 and self._clamps)
        )
