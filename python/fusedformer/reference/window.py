from typing import Any

import torch
from torch import Tensor

# How many keys a query sees to its left and to its right. -1 is all of them.
Window = tuple[int, int]
NO_WINDOW = (-1, -1)


def with_window(
    mask: Tensor | None, window: Window, queries: int, keys: int, like: Tensor, shift: Any = None
) -> Tensor | None:
    """`mask`, hiding also what is outside the window. Query i is at the place of key i + `shift`,
    which by default lines up the last query with the last key."""
    left, right = window
    if left < 0 and right < 0:
        return mask
    place = torch.arange(queries, device=like.device)[:, None]
    place = place + (keys - queries if shift is None else shift)
    key = torch.arange(keys, device=like.device)
    if left < 0 or right < 0:
        inside = key <= place + right if left < 0 else key >= place - left
    else:
        inside = (key >= place - left) & (key <= place + right)
    if mask is None:
        return inside
    return mask & inside if mask.dtype == torch.bool else torch.where(inside, mask, -torch.inf)


def packed_shift(cu_seq_q: Tensor, cu_seq_k: Tensor) -> Tensor:
    """The `shift` of each packed sequence, once they are padded on the right."""
    return (cu_seq_k.diff() - cu_seq_q.diff())[:, None, None, None]
