"""Reading which tokens are padding from a Hugging Face mask, with one synchronisation at most."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.packing import Flags, can_pack, read_flags
from fusedformer.models.fused_module import Call

_already_read: ContextVar[tuple[Tensor | None, Flags | None]] = ContextVar(
    "already read", default=(None, None)
)


def input_of(call: Call) -> Any:
    ids = call.get("input_ids")
    return call.get("inputs_embeds", call.get("hidden_states")) if ids is None else ids


def token_mask(call: Call) -> Tensor | None:
    """The call's mask, if it has one flag for each token of the input."""
    mask, given = call.get("attention_mask"), input_of(call)
    if not isinstance(mask, Tensor) or mask.dim() != 2 or given is None:
        return None
    return (
        mask
        if mask.shape == given.shape[: None if given is call.get("input_ids") else -1]
        else None
    )


def score_mask(call: Call) -> Tensor | None:
    """The call's mask, if it is (samples, heads, queries, keys) over its own hidden states."""
    mask, x = call.get("attention_mask"), call["hidden_states"]
    is_usual = (
        isinstance(mask, Tensor)
        and mask.dim() == 4
        and (mask.shape[0] == 1 or mask.shape[0] == x.shape[0])
        and mask.shape[3] == x.shape[1]
        and (mask.dtype == torch.bool or mask.is_floating_point())
    )
    return mask if is_usual else None


def visible_tokens(mask: Tensor) -> Tensor:
    """(samples, length): the keys that any query sees, for either kind of mask."""
    return mask != 0 if mask.dim() == 2 else _visible(mask).any(1).any(1)


def _visible(mask: Tensor) -> Tensor:
    # For eager attention, transformers marks padding with the lowest finite value.
    return mask if mask.dtype == torch.bool else ~(mask <= torch.finfo(mask.dtype).min)


def real_tokens(mask: Tensor, samples: int) -> Flags | None:
    """None if either kind of mask cannot be read now, or does more than hide padding."""
    if not can_pack(mask):
        return None
    if mask.dim() == 2:
        return read_flags(mask.cpu() != 0)  # in this order, for a launch less
    known, flags = _already_read.get()
    if known is mask or mask.requires_grad:
        return flags if known is mask else None
    first = mask[:, :1, :1]
    real = _visible(first)
    is_pure = ((mask[:, :, :1] if mask.stride(2) == 0 else mask) == first).all()
    if mask.dtype != torch.bool:
        # A finite mask over every key of a sample does not hide them: the kernel must add it.
        is_pure &= (real == (first == 0)).all() & real.any(-1).all()
    return read_flags(real[:, 0, 0].expand(samples, -1), is_pure)


def call_knowing(mask: Tensor, real: Flags | None, call: Callable[[], Any]) -> Any:
    """`call()`, during which `real_tokens(mask)` is `real`."""
    token = _already_read.set((mask, real))
    try:
        return call()
    finally:
        _already_read.reset(token)
