"""What one call gives a layer's attention, besides the tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from fusedformer.layers.description import Attention
from fusedformer.layers.packing import Packing


class KVCache(Protocol):
    """Keys and values are (samples, heads, tokens, head size)."""

    def stored(self, attention: Attention) -> tuple[Tensor, Tensor] | None:
        """Cross-attention's, once they have been computed."""

    def extend(self, attention: Attention, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores these, and returns all that the attention sees."""


class Mask(NamedTuple):
    # As SDPA's mask; or, for packed attention, a table of relative positions.
    bias: Tensor | None = None
    is_causal: bool = False
    # For an attention that is called.
    keywords: Mapping[str, Any] | None = None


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
    # Only each sample's first token is a query.
    pools: bool = False

    def mask_for(self, reads_memory: bool) -> Mask:
        return self.memory_mask if reads_memory else self.mask

    def for_first_tokens(self) -> "Context":
        bias = self.mask.bias
        if bias is not None and self.packing is not None and self.packs_attention:
            bias = bias[:, self.packing.max_q - 1 :]
        elif bias is not None:
            bias = bias[..., :1, :]
        return self._replace(mask=Mask(bias, self.mask.is_causal), pools=True)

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
