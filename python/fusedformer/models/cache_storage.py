"""Letting the layers of transformers' dynamic caches grow in place.

transformers copies a layer's keys and values at every token, and again to reorder beams. So while
only our kernels read a layer, it has a subclass of its own class, and a buffer with room to spare.
Anything else that touches its keys or values first makes it transformers' own again.
"""

import threading
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

_KEY = "_fusedformer_storage"
_LEAST_SPARE_TOKENS = 64
# Threads may copy one prompt's cache at the same time.
_releasing = threading.Lock()


class Lineage:
    """Which sample wrote each token. Beams agree on all but their last few, and only those move."""

    def __init__(self, writers: Any = None) -> None:
        self._writers = writers  # (samples, tokens). Each sample wrote its own later ones.
        self._last: tuple[Any, Any] = None, None

    def reordered(self, order: list[int], tokens: int) -> tuple["Lineage", int]:
        """And the first token that changes. The layers of a cache all ask this in turn."""
        if self._last[0] != (order, tokens):
            before = np.arange(len(order), dtype=np.int32)[:, None].repeat(tokens, 1)
            if self._writers is not None:
                before[:, : self._writers.shape[1]] = self._writers
            after = before[order]
            changed = np.flatnonzero((after != before).any(0))
            first = int(changed[0]) if len(changed) else tokens
            self._last = (order, tokens), (Lineage(after), first)
        return self._last[1]


class Storage:
    """`buffer` is (samples, heads of keys and then of values, room, head size)."""

    __slots__ = "buffer", "layout", "lineage", "room", "sharers", "start", "stop"

    def __init__(self, layout: tuple[Any, ...], room: int, lineage: Lineage, sharers: int) -> None:
        samples, heads, size, dtype, device = self.layout = layout
        self.buffer = torch.empty(
            samples // sharers, 2 * heads, room, size, dtype=dtype, device=device
        )
        self.room, self.start, self.stop = room, 0, 0
        self.lineage = lineage
        self.sharers = sharers  # so many neighbouring samples are the same, and are stored once

    def make_room(self, tokens: int) -> None:
        kept = self.stop - self.start
        self.room = kept + tokens + max(_LEAST_SPARE_TOKENS, kept // 8)
        samples, heads, _, size = self.buffer.shape
        buffer = self.buffer.new_empty(samples, heads, self.room, size)
        buffer[:, :, :kept] = self.buffer[:, :, self.start : self.stop]
        if self.start:
            self.lineage = Lineage()
        self.buffer, self.start, self.stop = buffer, 0, kept

    def reorder(self, indices: Any) -> bool:
        """False if that takes transformers' own code."""
        samples = self.layout[0]
        if (
            not isinstance(indices, Tensor)
            or indices.shape != (samples,)
            or indices.dtype not in (torch.int32, torch.int64)
        ):
            return False
        order = indices.tolist()
        if self.sharers > 1:
            return all(x // self.sharers == i // self.sharers for i, x in enumerate(order))
        if min(order) < 0 or max(order) >= samples:
            return False
        self.lineage, first = self.lineage.reordered(order, self.stop)
        if first < self.stop:
            with torch.inference_mode():  # in which the buffer may have been made
                changed = self.buffer[:, :, max(first, self.start) : self.stop]
                changed.copy_(changed.index_select(0, indices.to(changed.device)))
        return True

    def keys_and_values(self) -> list[Tensor]:
        halves = self.buffer[:, :, self.start : self.stop].chunk(2, 1)
        return [x.repeat_interleave(self.sharers, 0).contiguous() for x in halves]


def storage_of(layer: Any) -> Storage | None:
    return layer.__dict__.get(_KEY)


def adopt(
    layer: Any, layout: tuple[Any, ...], tokens: int, lineage: Lineage, sharers: int
) -> Storage | None:
    """With room for so many more tokens. None if what the layer holds has another layout."""
    samples, heads, size, dtype, device = layout
    held = [layer.keys, layer.values] if layer.get_seq_length() else []
    if any(
        sharers > 1
        or type(x) is not Tensor
        or x.requires_grad
        or (x.dtype, x.device) != (dtype, device)
        or x.shape != (samples, heads, *held[0].shape[2:3], size)
        for x in held
    ):
        return None
    kept = held[0].shape[2] if held else 0
    # Many a first call is the only one, and needs nothing spare.
    spare = _LEAST_SPARE_TOKENS if kept and tokens else 0
    storage = Storage(layout, kept + tokens + spare, lineage, sharers)
    for half, x in zip(storage.buffer.chunk(2, 1), held, strict=False):
        half[:, :, :kept] = x
    storage.stop = kept
    if not held:
        layer.lazy_initialization(storage.buffer, storage.buffer)
    vars(layer).update({"keys": None, "values": None, _KEY: storage})
    layer.__class__ = _adopted_class(layer.__class__)
    return storage


def release(layer: Any) -> Any:
    """Makes it transformers' own again, and returns it."""
    with _releasing:
        if (storage := storage_of(layer)) is not None:
            state = vars(layer)
            state["keys"], state["values"] = storage.keys_and_values()
            layer.__class__ = layer.original
            del state[_KEY]
    return layer


def _released_attribute(name: str) -> property:
    return property(
        lambda layer: getattr(release(layer), name),
        lambda layer, value: setattr(release(layer), name, value),
    )


@cache
def _adopted_class(own: Any) -> type:
    class Adopted(own):  # type: ignore[misc]
        original = own
        _layer_type = None  # or transformers would register the class
        keys, values = _released_attribute("keys"), _released_attribute("values")

        def get_seq_length(self) -> int:
            if (storage := self.__dict__.get(_KEY)) is None:  # another thread has released it
                return self.get_seq_length()
            return self.cumulative_length if self.is_sliding else storage.stop

        def reorder_cache(self, beam_idx: Any) -> None:
            if not self.__dict__[_KEY].reorder(beam_idx):
                release(self).reorder_cache(beam_idx)

        def crop(self, tokens_to_remove: int) -> None:
            storage, count = self.__dict__[_KEY], tokens_to_remove
            if self.is_sliding or type(count) is not int or count >= 0:
                release(self).crop(count)
            else:
                storage.stop, storage.lineage = max(0, storage.stop + count), Lineage()

        def __reduce_ex__(self, protocol: Any) -> Any:
            return release(self).__reduce_ex__(protocol)

    Adopted.__name__ = own.__name__
    return Adopted
