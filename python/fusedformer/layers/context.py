"""What one call gives a layer's attention, besides the tokens."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fusedformer.layers.description import Attention
from fusedformer.layers.packing import Packing
from fusedformer.reference.window import NO_WINDOW, Window


class CachedAttention(NamedTuple):
    cache_index: int
    reads_memory: bool
    key_heads: int
    head_size: int


class Reservation(NamedTuple):
    """Room in a cache for the C++ loop to fill."""

    # For each attention: (samples, heads of keys and then of values, room, head size).
    buffers: list[Tensor]
    # For each, the start and the stop of what it sees. The call's own keys come last.
    spans: list[int]
    # None once its keys are stored. It has one sample for each `sharers` of the tokens'.
    memory: Tensor | None
    sharers: int
    # Until this is called, the cache holds what it held.
    commit: Callable[[], None]


class KVCache(Protocol):
    """Keys and values are (samples, heads, tokens, head size)."""

    def stored(self, attention: Attention) -> tuple[Tensor, Tensor] | None:
        """Cross-attention's, once they have been computed."""

    def is_empty(self, attention: Attention) -> bool:
        """Whether `extend` would return just what it is given."""

    def extend(self, attention: Attention, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores these, and returns all that the attention sees."""

    def reserve(
        self, attentions: Sequence[CachedAttention], x: Tensor, memory: Tensor | None
    ) -> Reservation | None:
        """None if only `extend` can serve."""


class Pool(Enum):
    """The one token of each sample that a last layer computes."""

    FIRST = auto()
    LAST = auto()


Angles = tuple[Tensor, Tensor]


class Distances(NamedTuple):
    """What a `Disentangled` attention reads."""

    embeddings: Tensor  # (rows, width)
    # (queries, keys): the row that a query meets, and the row that a key meets.
    for_queries: Tensor
    for_keys: Tensor


class Mask(NamedTuple):
    """Which keys each query sees, and what it knows of their positions."""

    # As SDPA's mask; or, for packed attention, a table of relative positions.
    bias: Tensor | None = None
    is_causal: bool = False
    # For an attention that is called.
    keywords: Mapping[str, Any] | None = None
    window: Window = NO_WINDOW
    # Cosines and sines for rotary positions. Their tokens lie as the layer's do.
    angles: Angles | None = None
    distances: Distances | None = None


class Context(NamedTuple):
    mask: Mask = Mask()
    # The tokens are (1, tokens, width), and not (samples, length, width).
    packing: Packing | None = None
    # Attention reads them so too. Otherwise they are padded for it, between its projections.
    packs_attention: bool = False
    memory: Tensor | None = None
    memory_mask: Mask = Mask()
    cache: KVCache | None = None
    # The tokens and the memory are (length, samples, width).
    is_sequence_first: bool = False
    # Only this token of each sample is a query.
    pools: Pool | None = None

    def mask_for(self, reads_memory: bool) -> Mask:
        return self.memory_mask if reads_memory else self.mask

    def extend_cache(self, body: Attention, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        assert self.cache is not None
        if (angles := self.mask.angles) is not None and angles[0].dtype != key.dtype:
            # Under autocast, float32 angles widen the keys that transformers stores.
            key = key.to(torch.promote_types(key.dtype, angles[0].dtype))
        return self.cache.extend(body, key, value)

    def pooling(self, pools: Pool) -> "Context":
        """A window lines up the last query with the last key, so it cannot go with `Pool.FIRST`."""
        mask, is_first = self.mask, pools is Pool.FIRST
        bias, distances = mask.bias, mask.distances
        row = slice(1) if is_first else slice(-1, None)
        if bias is not None and self.packing is not None and self.packs_attention:
            longest = self.packing.max_q
            bias = bias[:, longest - 1 :] if is_first else bias[:, :longest]
        elif bias is not None:
            bias = bias[..., row, :]
        if distances is not None:
            distances = Distances(distances[0], distances[1][row], distances[2][row])
        mask = mask._replace(bias=bias, is_causal=mask.is_causal and is_first, distances=distances)
        return self._replace(mask=mask, pools=pools)

    def pooled_places(self) -> Tensor:
        """Among the packed tokens."""
        assert self.packing is not None
        cu_seq = self.packing.cu_seq_q
        return cu_seq[:-1] if self.pools is Pool.FIRST else cu_seq[1:] - 1

    def pooled(self, x: Tensor) -> Tensor:
        if self.packing is not None:
            return torch.index_select(x, 1, self.pooled_places())
        return x[:, :1] if self.pools is Pool.FIRST else x[:, -1:]

    def query_angles(self) -> Angles | None:
        angles = self.mask.angles
        if angles is None or self.pools is None:
            return angles
        return self.pooled(angles[0]), self.pooled(angles[1])

    def offsets(self) -> tuple[Tensor | None, Tensor | None, int, int]:
        """`cu_seq_q`, `cu_seq_k`, `max_q` and `max_k`."""
        packing = self.packing
        if packing is None or not self.packs_attention:
            return None, None, 0, 0
        if self.pools:
            return packing.one_query_each(), packing.cu_seq_k, 1, packing.max_k
        return packing.cu_seq_q, packing.cu_seq_k, packing.max_q, packing.max_k

    def split_heads(self, x: Tensor, head_size: int) -> Tensor:
        """(tokens, heads, size) for packed attention, and else (samples, heads, tokens, size)."""
        first, second, width = x.shape
        if self.packs_attention:
            return x.view(second, width // head_size, head_size)
        x = x.view(first, second, width // head_size, head_size)
        return x.permute(1, 2, 0, 3) if self.is_sequence_first else x.transpose(1, 2)

    def join_heads(self, x: Tensor) -> Tensor:
        if self.packs_attention:
            return x.reshape(1, x.shape[0], x.shape[1] * x.shape[2])
        return (x.permute(2, 0, 1, 3) if self.is_sequence_first else x.transpose(1, 2)).flatten(2)


def separate(projected: Sequence[Tensor]) -> Sequence[Tensor]:
    """Queries, keys and values, from the results of an attention's projections."""
    if len(projected) == 3:
        return projected
    return *projected[:-1], *projected[-1].chunk(4 - len(projected), -1)
