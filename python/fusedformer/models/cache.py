"""transformers' cache as a `KVCache`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.layers.context import CachedAttention, Reservation
from fusedformer.layers.description import Attention
from fusedformer.layers.packing import can_pack
from fusedformer.layers.provenance import is_library_function
from fusedformer.models.cache_storage import Lineage, Storage, adopt, release, storage_of

SOURCE = "transformers.cache_utils"


class TransformersCache(NamedTuple):
    whole: Any

    @property
    def own(self) -> Any:
        return getattr(self.whole, "self_attention_cache", self.whole)

    def stored(self, attention: Attention) -> tuple[Tensor, Tensor] | None:
        if not (attention.reads_memory and self.whole.is_updated.get(attention.cache_index)):
            return None
        layer = self.whole.cross_attention_cache.layers[attention.cache_index]
        return layer.keys, layer.values

    def is_empty(self, attention: Attention) -> bool:
        index = attention.cache_index
        half = self.whole.cross_attention_cache if attention.reads_memory else self.own
        return (
            type(index) is int
            and index >= 0
            and _is_plain(half, index + 1)
            and _can_adopt(half.layers[index])
            and half.layers[index].get_seq_length() == 0
            and self.stored(attention) is None
        )

    def extend(self, attention: Attention, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if not attention.reads_memory:
            return self.own.update(key, value, attention.cache_index)
        self.whole.is_updated[attention.cache_index] = True
        return self.whole.cross_attention_cache.update(key, value, attention.cache_index)

    def reserve(
        self, attentions: Sequence[CachedAttention], x: Tensor, memory: Tensor | None
    ) -> Reservation | None:
        samples, tokens, _ = x.shape
        halves = [self.own] if memory is None else [self.own, self.whole.cross_attention_cache]
        count = max(attention.cache_index for attention in attentions) + 1
        if not all(_is_plain(half, count) for half in halves):
            return None
        sharers, sources = 1, 0
        if memory is not None:
            crosses = [attention.cache_index for attention in attentions if attention.reads_memory]
            if (plan := self._plan_memory(crosses, memory, samples)) is None:
                return None
            sharers, sources = plan

        place, lineage = (x.dtype, x.device), Lineage()
        buffers, growth, spans = [], [], list[int]()
        for index, reads_memory, heads, size in attentions:
            layer, layout = halves[reads_memory].layers[index], (samples, heads, size, *place)
            new, shared = (sources, sharers) if reads_memory else (tokens, 1)
            storage = storage_of(layer)
            if storage is None or storage.layout != layout or storage.sharers != shared:
                storage = (
                    adopt(layer, layout, new, lineage, shared)
                    if _can_adopt(release(layer))
                    else None
                )
            if storage is None or (layer.is_sliding and vars(layer).get("record_past")):
                return None
            if storage.stop + new > storage.room:
                storage.make_room(new)
            buffers.append(storage.buffer)
            spans += storage.start, storage.stop + new
            growth.append((layer, storage, new))
        commit = partial(self._commit, growth, crosses if sources else [])
        distinct = memory[::sharers] if memory is not None and sources else None
        return Reservation(buffers, spans, distinct, sharers, commit)

    def _plan_memory(
        self, indices: list[int], memory: Tensor, samples: int
    ) -> tuple[int, int] | None:
        """How many samples share each one's keys, and how many of those are yet to be computed."""
        layers = [self.whole.cross_attention_cache.layers[index] for index in indices]
        is_updated = [self.whole.is_updated.get(index) for index in indices]
        if all(is_updated):
            storages = list(map(storage_of, layers))
            return storages[0].sharers if all(storages) and storages[0] else 1, 0
        if any(is_updated) or any(x.is_sliding or x.get_seq_length() for x in layers):
            return None
        return (
            (_repeats(memory), memory.shape[1])
            if len(memory) == samples and memory.numel()
            else None
        )

    def _commit(self, growth: list[tuple[Any, Storage, int]], filled: list[int]) -> None:
        for layer, storage, tokens in growth:
            storage.stop += tokens
            if layer.is_sliding:
                layer.cumulative_length += tokens
                storage.start = max(storage.start, storage.stop - layer.sliding_window + 1)
        for index in filled:
            self.whole.is_updated[index] = True


def _is_plain(cache: Any, layers: int) -> bool:
    """Whether updating it would only append. It is given so many layers, as that would give it."""
    if type(cache).__name__ != "DynamicCache" or cache.offloading or "update" in vars(cache):
        return False
    while len(cache.layers) < layers and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())
    classes: set[Any] = {type(cache), *map(type, cache.layers)}
    return len(cache.layers) >= layers and all(is_library_function(cls.update) for cls in classes)


def _can_adopt(layer: Any) -> bool:
    cls = type(layer)
    return (
        cls.__module__ == SOURCE
        and cls.__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer")
        and not any(map(callable, vars(layer).values()))
        and vars(layer).get("sliding_window", 2) > 1
    )


def _repeats(memory: Tensor) -> int:
    """How many times each sample is given in a row, as it is for beams."""
    count = 1
    while can_pack(memory) and count < len(memory) and torch.equal(memory[count], memory[0]):
        count += 1
    if count == 1 or len(memory) % count:
        return 1
    groups = memory.unflatten(0, (-1, count))
    return count if torch.equal(groups, groups[:, :1].expand_as(groups)) else 1
