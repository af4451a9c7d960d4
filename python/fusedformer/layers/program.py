"""Running any number of layers in one call of the C++ loop.

That is for inference. A short query would otherwise spend much of its time in Python, and most of
it on a GPU.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.context import CachedAttention, Context, Mask, Pool, Reservation
from fusedformer.layers.description import Attention, Dense, Head, Layer, leaves_of
from fusedformer.layers.encoding import ABSENT, Encoding, norm_ops, outputs_of, separate_projections
from fusedformer.ops.direct import direct_kernels
from fusedformer.ops.int8_linear import without_backward

# Ctrl-C takes effect between calls, so one is kept to about a second on two cores.
_MOST_MULTIPLY_ADDS, _MOST_LAYERS = 1 << 36, 128
_requires_grad = attrgetter("requires_grad")


class Program(Encoding):
    def __init__(self, layers: Sequence[Layer], head: Head | None = None) -> None:
        super().__init__(layers, head)
        self._head = head
        in_layers = self.weights()[: self.first_place_of_head]
        self._weights_in_layer = sum(x.numel() for x in in_layers) // len(layers)
        first: Any = layers[0].sublayers[0].body
        self._first_projection: Dense = first.projections[0]
        bodies: list[Any] = [sublayer.body for layer in layers for sublayer in layer.sublayers]
        self._widest_head = max(getattr(body, "head_size", 0) for body in bodies)
        self._ops = {"attention"} | norm_ops(leaves_of(tuple(layers)))
        self._attentions = [body for body in bodies if isinstance(body, Attention)]
        self._reads_memory = any(x.reads_memory for x in self._attentions)

    @cached_property
    def _cached_attentions(self) -> list[CachedAttention] | None:
        """None unless each has a place of its own in a cache."""
        found = []
        for x in self._attentions:
            if type(x.cache_index) is not int or x.cache_index < 0:
                return None
            heads = outputs_of(separate_projections(x)[1]) // x.head_size
            found.append(CachedAttention(x.cache_index, x.reads_memory, heads, x.head_size))
        return found if len({x[:2] for x in found}) == len(found) else None

    def run(
        self, x: Tensor, context: Context, masks: Sequence[Mask], pools: Pool | None
    ) -> Tensor | None:
        """None where this does not apply. There is one of `masks` for each layer, or for all."""
        memory, weights = context.memory, self.weights()
        if torch.is_grad_enabled():
            if self.packed_places:
                run = partial(self.run, x, context, masks, pools)
                return without_backward(run, x, memory, *weights)
            if any(map(_requires_grad, weights)):
                return None
        kernels = self._kernels_for(x, context, masks)
        room = None if kernels is None else self._reserve(x, context)
        if room is None:
            return None
        memory = room.memory
        if context.is_sequence_first:
            x, memory = x.transpose(0, 1), None if memory is None else memory.transpose(0, 1)
        memory = None if memory is None else memory.contiguous()
        cu_seq, _, longest, _ = context.offsets()
        memory_mask = _for_sharers(context.memory_mask, x, room.sharers)
        inputs = _Inputs(x, memory_mask if self._reads_memory else None)
        rows = list(map(inputs.encode, masks))

        count = len(self.starts) - 1
        each = len(room.buffers) // count
        work = max(1, x.numel() // max(1, x.shape[-1]) * self._weights_in_layer)
        step = max(1, min(_MOST_LAYERS, _MOST_MULTIPLY_ADDS // work)) if x.is_cpu else _MOST_LAYERS
        for first in range(0, count, step):
            span = self.starts[first], self.starts[min(count, first + step)]
            table = rows[0] if len(rows) == 1 else [*chain(*rows[first : first + step])]
            is_last, (*tokens, width) = first + step >= count, x.shape
            pooling: Any = ABSENT, False, None, None, None
            if pools and is_last:
                tokens, pooling = self._pooling(x, context._replace(mask=masks[-1], pools=pools))
            if self._head is not None and is_last:
                width = outputs_of(self._head.projection)
            program = weights, self.codes, self.numbers, *span
            begin, end = first * each, (first + step) * each
            caches = room.sharers, room.buffers[begin:end], room.spans[2 * begin : 2 * end]
            call = inputs.tensors, table, cu_seq, longest, memory, *caches
            out = x.new_empty(*tokens, width)
            try:
                kernels.layers(x.contiguous(), *program, *call, *pooling, out)
            except ValueError:
                return None  # the ops say what is wrong, or can serve it
            x = out
        room.commit()
        return x.transpose(0, 1).contiguous() if context.is_sequence_first else x

    def _kernels_for(self, x: Tensor, context: Context, masks: Sequence[Mask]) -> Any:
        given = [context.memory, context.memory_mask.bias]
        for mask in dict(zip(map(id, masks), masks, strict=True)).values():
            given += mask.bias, *(mask.angles or ())
        kernels, first = direct_kernels("linear", x, *given), self._first_projection
        if kernels is None or not (
            first.is_int8 or kernels.suits_layers(x, first.read()[0], self._widest_head)
        ):
            return None
        if not x.is_cpu:
            ops = self._ops | {"rotary"} if masks[0].angles is not None else self._ops
            ops = ops | {"varlen_attention"} if context.packs_attention else ops
            if any(direct_kernels(op, x) is None for op in ops):
                return None
        return kernels

    def _reserve(self, x: Tensor, context: Context) -> Reservation | None:
        memory = context.memory if self._reads_memory else None
        if context.cache is None:
            return Reservation([], [], memory, 1, _nothing)
        if self._cached_attentions is None or x.numel() == 0:
            return None
        return context.cache.reserve(self._cached_attentions, x, memory)

    def _pooling(self, x: Tensor, last: Context) -> tuple[list[int], tuple[Any, ...]]:
        """The result's samples and tokens, and the loop's arguments."""
        tokens = [len(x), 1] if last.packing is None else [1, last.packing.samples]
        angles = [y.expand(*tokens, -1) for y in last.query_angles() or ()]
        return tokens, (
            self.starts[-2],
            last.pools is Pool.LAST,
            last.offsets()[0],
            *(angles or (None, None)),
        )


def _nothing() -> None:
    pass


def _for_sharers(mask: Mask, x: Tensor, sharers: int) -> Mask:
    """The samples that share their memory attend to it as one."""
    bias = mask.bias
    if (
        sharers == 1
        or bias is None
        or bias.dim() != 4
        or len(bias) not in (1, len(x))
        or bias.shape[2] not in (1, x.shape[1])
    ):
        return mask
    groups = bias.expand(len(x), -1, x.shape[1], -1).unflatten(0, (-1, sharers))
    return mask._replace(bias=groups.transpose(1, 2).flatten(2, 3))


class _Inputs:
    """The tensors of a call's masks, each listed once."""

    def __init__(self, x: Tensor, memory_mask: Mask | None) -> None:
        self.tensors: list[Tensor] = []
        self._samples = x.shape[0]
        self._rows: dict[int, list[int]] = {}
        self._memory_row = [] if memory_mask is None else self._row(memory_mask)

    def encode(self, mask: Mask) -> list[int]:
        """A row for each attention of a layer that is given this mask."""
        if id(mask) not in self._rows:
            self._rows[id(mask)] = self._row(mask) + self._memory_row
        return self._rows[id(mask)]

    def _row(self, mask: Mask) -> list[int]:
        angles = [y.expand(self._samples, -1, -1).contiguous() for y in mask.angles or ()]
        places = map(self._enter, (mask.bias, *(angles or (None, None))))
        return [*places, mask.is_causal, *mask.window]

    def _enter(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return ABSENT
        self.tensors.append(tensor)
        return len(self.tensors) - 1
