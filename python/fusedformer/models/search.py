"""transformers' logits processors, where its own way costs as much as a small model's step.

Four of them search the whole vocabulary for a few ids at every token. Top-p sorts all of it, even
after top-k has left fifty.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.provenance import is_library_function

_SOURCE = "transformers.generation.logits_process"
# From a processor and the length so far, the ids that it suppresses, if any.
_SUPPRESSED: dict[str, Callable[[Any, int], Tensor | None]] = {
    "MinLengthLogitsProcessor": lambda x, length: x.eos_token_id if length < x.min_length else None,
    "MinNewTokensLengthLogitsProcessor": lambda x, length: (
        x.eos_token_id if length - x.prompt_length_to_skip < x.min_new_tokens else None
    ),
    "SuppressTokensAtBeginLogitsProcessor": lambda x, length: (
        x.begin_suppress_tokens if length == x.begin_index else None
    ),
    "SuppressTokensLogitsProcessor": lambda x, length: x.suppress_tokens,
}


def with_shortcuts(processors: Any) -> Any:
    """A list of the same processors, which gives the same scores."""
    return _quick_list(processors.__class__)(processors) if _stock_name(processors) else processors


def _stock_name(processor: Any) -> str | None:
    cls = type(processor)
    return cls.__name__ if cls.__module__ == _SOURCE and _is_stock(cls.__call__) else None


_is_stock = cache(is_library_function)


@cache
def _quick_list(original: Any) -> Any:
    class QuickList(original):  # type: ignore[misc]
        def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
            for processor in self:
                # On a GPU the shortcuts would synchronise.
                out = _shortcut(processor, input_ids, scores) if scores.is_cpu else None
                scores = original([processor])(input_ids, scores, **kwargs) if out is None else out
            return scores

        def __reduce_ex__(self, protocol: Any) -> Any:
            return original, (list(self),)

    return QuickList


def _shortcut(processor: Any, input_ids: Tensor, scores: Tensor) -> Tensor | None:
    name = _stock_name(processor)
    if scores.dim() != 2:
        return None
    if name in _SUPPRESSED:
        ids = _SUPPRESSED[name](processor, input_ids.shape[-1])
        if ids is None:
            return scores if name == "SuppressTokensAtBeginLogitsProcessor" else scores.clone()
        known = [x for x in ids.flatten().tolist() if 0 <= x < scores.shape[1]]
        return scores.index_fill(
            1, torch.tensor(known, dtype=torch.int64, device="cpu"), -torch.inf
        )
    if name == "TopPLogitsWarper" and processor.filter_value == -torch.inf:
        left = (scores.amax(0) != -torch.inf).nonzero()[:, 0]
        if processor.min_tokens_to_keep <= len(left) <= scores.shape[1] // 2:
            return scores.index_copy(1, left, processor(input_ids, scores[:, left]))
    return None
