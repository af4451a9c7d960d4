"""Running a padded batch as its real tokens alone, end to end."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusedformer.ops import tracing

# (samples, length), on the host. NumPy is several times quicker than torch on so little.
Flags = NDArray[np.bool_]


def can_pack(x: Any) -> bool:
    """Packing makes shapes depend on a mask's values, which no captured graph can follow."""
    active = tracing.active()
    return not (
        (active is not None and active.hides_values)
        or type(x) is not Tensor
        or x.is_meta
        or x.numel() == 0
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def read_flags(flags: Tensor, is_valid: Tensor | None = None) -> Flags | None:
    """`flags`, unless the scalar `is_valid` is false. A forward's only synchronisation."""
    if is_valid is None:
        return flags.cpu().numpy()
    both = torch.cat([flags.flatten(), is_valid.view(1)]).cpu().numpy()
    return both[:-1].reshape(flags.shape) if both[-1] else None


class Packing:
    """Where a batch's tokens lie once packed. All of them are queries, and the real ones keys."""

    def __init__(self, real: Flags, device: torch.device, keep_first: bool = False) -> None:
        """`keep_first` keeps each sample's first position, which a model may pool even when it is
        padding."""
        (self.samples, self.length), self._real = real.shape, real
        kept = real
        if keep_first and not real[:, 0].all():
            kept = real.copy()
            kept[:, 0] = True

        def on_device(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(values).to(device, non_blocking=True)

        def positions(flags: Flags) -> Tensor | None:
            return None if flags.all() else on_device(np.flatnonzero(flags))

        def offsets(flags: Flags) -> tuple[Tensor, int]:
            lengths, cu_seq = flags.sum(1), np.zeros(len(flags) + 1, np.int32)
            np.cumsum(lengths, out=cu_seq[1:])
            return on_device(cu_seq), int(lengths.max())

        self._kept = positions(kept)
        # Which of the packed tokens are keys, unless all are.
        self.keys = None if kept is real else positions(real[kept])
        self.cu_seq_q, self.max_q = offsets(kept)
        self.cu_seq_k, self.max_k = (self.cu_seq_q, self.max_q) if kept is real else offsets(real)

    def pack(self, x: Tensor) -> Tensor:
        """(samples, length, width) -> (1, tokens, width)"""
        if self._kept is None:
            return x.reshape(1, -1, x.shape[-1])
        return x.flatten(0, 1).index_select(0, self._kept)[None]

    def unpack(self, x: Tensor) -> Tensor:
        """The inverse of `pack`, with zeros where a token was left out."""
        if self._kept is not None:
            # index_copy would keep its source for backward.
            padded = x.new_zeros(self.samples * self.length, x.shape[-1])
            is_recorded = x.requires_grad and torch.is_grad_enabled()
            x = (
                padded.index_put_((self._kept,), x[0])
                if is_recorded
                else padded.index_copy_(0, self._kept, x[0])
            )
        return x.view(self.samples, self.length, x.shape[-1])

    def lengths(self) -> list[int] | None:
        """Each sample's number of tokens, unless some of those are not keys."""
        return self._real.sum(1).tolist() if self.keys is None else None

    def with_offsets(self, cu_seq: Tensor, longest: int) -> "Packing":
        """For layers that are given other sequences, packed already."""
        other = copy.copy(self)
        other.cu_seq_q = other.cu_seq_k = cu_seq
        other.max_q = other.max_k = longest
        other.samples = len(cu_seq) - 1
        return other

    def keeps_distances(self) -> bool:
        """Whether tokens are as far apart packed as padded, as a relative bias needs."""
        runs = self._real[:, 0] + (self._real[:, 1:] > self._real[:, :-1]).sum(1)
        return self.keys is None and bool((runs <= 1).all())

    def one_query_each(self) -> Tensor:
        """The offsets of the samples' first tokens, once those alone are left."""
        return torch.arange(self.samples + 1, dtype=torch.int32, device=self.cu_seq_q.device)
