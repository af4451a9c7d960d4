"""Running a padded batch as its real tokens alone, end to end."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.ops import tracing


def can_pack(x: Tensor) -> bool:
    """Packing makes shapes depend on a mask's values, which no captured graph can follow."""
    active = tracing.active()
    return not (
        (active is not None and active.hides_values)
        or type(x) is not Tensor
        or x.is_meta
        or x.numel() == 0
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def read_if(real: Tensor, valid: Tensor) -> Tensor | None:
    """`real` on the host if the scalar `valid` is true. A forward's only synchronisation."""
    both = torch.cat([real.flatten(), valid.view(1)]).cpu()
    return both[:-1].view(real.shape) if both[-1] else None


class Packing:
    """Where a batch's tokens lie once packed. All of them are queries, and the real ones keys."""

    def __init__(self, real: Tensor, device: torch.device, keep_first: bool = False) -> None:
        """`real` is a (samples, length) bool tensor on the host. `keep_first` keeps each sample's
        first position, which a model may pool even when it is padding."""
        self.padded_shape, self._real = real.shape, real
        kept = real
        if keep_first and not real[:, 0].all():
            kept = real.clone()
            kept[:, 0] = True

        def positions(flags: Tensor) -> Tensor | None:
            return None if flags.all() else flags.nonzero()[:, 0].to(device, non_blocking=True)

        def offsets(flags: Tensor) -> tuple[Tensor, int]:
            lengths = flags.sum(1)
            cu_seq = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
            return cu_seq.to(device, non_blocking=True), int(lengths.max())

        self._kept = positions(kept.flatten())
        self._keys = None if kept is real else positions(real[kept])
        self.cu_seq_q, self.max_q = offsets(kept)
        self.cu_seq_k, self.max_k = (self.cu_seq_q, self.max_q) if kept is real else offsets(real)

    def pack(self, x: Tensor) -> Tensor:
        """(samples, length, width) -> (1, tokens, width)"""
        x = x.reshape(1, -1, x.shape[-1])
        return x if self._kept is None else x[0].index_select(0, self._kept)[None]

    def unpack(self, x: Tensor) -> Tensor:
        """The inverse of `pack`, with zeros where a token was left out."""
        x = x[0]
        if self._kept is not None:
            x = x.new_zeros(self.padded_shape.numel(), x.shape[-1]).index_copy_(0, self._kept, x)
        return x.view(*self.padded_shape, x.shape[-1])

    def lengths(self) -> list[int] | None:
        """Each sample's number of tokens, unless some of those are not keys."""
        return self._real.sum(1).tolist() if self.cu_seq_k is self.cu_seq_q else None

    def with_offsets(self, cu_seq: Tensor, longest: int) -> "Packing":
        """For layers that are given other sequences, packed already."""
        other = copy.copy(self)
        other.cu_seq_q = other.cu_seq_k = cu_seq
        other.max_q = other.max_k = longest
        return other

    def keeps_distances(self) -> bool:
        """Whether tokens are as far apart packed as padded, as a relative bias needs."""
        runs = self._real[:, 0] + (self._real[:, 1:] > self._real[:, :-1]).sum(1)
        return self.cu_seq_k is self.cu_seq_q and bool((runs <= 1).all())

    def keys(self, x: Tensor) -> Tensor:
        return x if self._keys is None else x.index_select(0, self._keys)

    def first_queries(self, x: Tensor) -> tuple[Tensor, "Packing"]:
        """Each sample's first token of packed `x`, and the layout for attending from those."""
        narrowed = object.__new__(Packing)  # torch 2.11 cannot compile copy.copy
        narrowed._keys, narrowed.cu_seq_k, narrowed.max_k = self._keys, self.cu_seq_k, self.max_k
        narrowed.cu_seq_q = torch.arange(len(self.cu_seq_q), dtype=torch.int32, device=x.device)
        narrowed.max_q = 1
        return x.index_select(1, self.cu_seq_q[:-1]), narrowed
