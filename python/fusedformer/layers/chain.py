"""Running one or more layers in the quickest way that gives the same result."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.context import Context, Mask, Pool
from fusedformer.layers.description import (
    Adapted,
    FeedForward,
    Head,
    Layer,
    Opaque,
    has_dropout,
    leaves_of,
)
from fusedformer.layers.executor import execute
from fusedformer.layers.node import run_as_one_node
from fusedformer.layers.program import Program, Unsupported
from fusedformer.layers.steps import STEPS
from fusedformer.ops import tracing


class Chain:
    """Layers that follow each other, with nothing in between that has to see their outputs."""

    def __init__(self, layers: Sequence[Layer], head: Head | None = None) -> None:
        self.layers, self._head = layers, head

    @cached_property
    def _leaves(self) -> list[list[Any]]:
        return [list(leaves_of(layer)) for layer in self.layers]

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

    def weights(self) -> list[Tensor] | None:
        """None unless the layers read nothing else, call no module and draw no random number."""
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
        for index, layer in enumerate(self.layers):
            if masks:
                context = context._replace(mask=masks[index])
            if pools and index == len(self.layers) - 1:
                context = context.pooling(pools)
            out = None
            if is_plain and context.cache is None and self._suits_one_node[index]:
                out = run_as_one_node(
                    layer, self._leaves[index], x, context, self._has_dropout[index]
                )
            x = execute(layer, x, context, STEPS) if out is None else out
        if self._head is None:
            return x
        norm, projection = self._head
        return STEPS.project(x if norm is None else STEPS.add_norm(x, None, 0.0, norm), projection)

    def _is_plain(self, x: Tensor, context: Context) -> bool:
        packing = context.packing
        return (
            (context.cache is None or packing is None)
            and (packing is None or (context.packs_attention and packing.keys is None))
            and x.dim() == 3
            and (context.memory is None or context.memory.dim() == 3)
            and not (x.dtype is torch.float16 and self._clamps)
        )
