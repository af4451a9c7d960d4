"""Fusing a language model's loss, while the model's own code goes on describing it.

During a call with labels, the projection onto the vocabulary returns a stand-in for its logits.
That follows the few steps by which transformers gets from logits to `cross_entropy`, and there runs
our kernel. Any other use computes the logits, so the result cannot depend on what the code does.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fusedformer.layers import binding
from fusedformer.layers.description import Dense
from fusedformer.layers.packing import can_pack
from fusedformer.ops import tracing
from fusedformer.ops.autocast import autocasts
from fusedformer.ops.cross_entropy import wide_loss

_METADATA = {Tensor.size, Tensor.dim, *(getattr(Tensor, x).__get__ for x in ("device", "shape"))}


class LossHead(NamedTuple):
    projection: nn.Module | None = None  # whose result is to be a stand-in
    keeps_logits: bool = True
    # Then finding the labelled tokens is worth a GPU's wait, which the op alone never causes.
    has_few_labels: bool = False


_NO_HEAD = LossHead()
_head = ContextVar("head", default=_NO_HEAD)


@contextmanager
def standing_in_for(head: LossHead) -> Iterator[None]:
    token = _head.set(head)
    try:
        yield
    finally:
        _head.reset(token)


def stand_in(module: nn.Module, x: Tensor, project: Callable[[Tensor], Tensor]) -> Tensor | None:
    """For `project(x)`, if `module` is the projection whose loss is being fused."""
    head, keeps_logits, _ = _head.get()
    if head is not module or type(x) is not Tensor:
        return None
    leaf = binding.projection(module)
    if not isinstance(leaf, Dense) or type((layer := leaf.read())[0]) not in tracing.PLAIN_TENSORS:
        return None
    dtype = torch.get_autocast_dtype(x.device.type) if autocasts(x) else x.dtype
    values = cache(lambda: project(x))
    source = _Source(values, None if keeps_logits else (x, *layer))
    return Logits.of(x, (*x.shape[:-1], len(layer[0])), dtype, values, source)


class _Source(NamedTuple):
    """What a loss is computed from: the same numbers as the stand-in's, in any shape or dtype."""

    logits: Callable[[], Tensor]
    # The input, weight and bias, where the logits are not wanted.
    projection: tuple[Tensor, Tensor, Tensor | None] | None


class Logits(Tensor):
    """Has the logits' shape, dtype and device, and a single NaN for its data."""

    computed: Callable[[], Tensor]
    source: _Source

    @classmethod
    def of(cls, like: Tensor, shape: Any, dtype: Any, computed: Any, source: _Source) -> "Logits":
        logits = like.new_full((), torch.nan, dtype=dtype).expand(shape).as_subclass(cls)
        logits.computed, logits.source = computed, source
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _METADATA:
                return func(*args, **kwargs)
            if args and type(args[0]) is cls:
                found = args[0]._follow(func, args[1:], kwargs)
                if found is not None:
                    return found
        args, kwargs = tree_map_only(cls, lambda x: x.computed(), (args, kwargs))
        return func(*args, **kwargs)

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if func is F.cross_entropy:
            return self._loss(*args, **kwargs)
        computed, classes = cache(lambda: func(self.computed(), *args)), self.shape[-1]
        if kwargs or self.dtype is torch.float64:
            return None
        if func is Tensor.float:
            return Logits.of(self, self.shape, torch.float32, computed, self.source)
        if func in (Tensor.view, Tensor.reshape) and args == (-1, classes):
            shape = self.numel() // classes, classes
            return Logits.of(self, shape, self.dtype, computed, self.source)
        if func is Tensor.add and type(args[0]) is Tensor and args[0].shape == (1, classes):
            return self._with_bias(args[0][0], computed)
        return None

    def _with_bias(self, added: Tensor, computed: Any) -> Tensor | None:
        """BART and its relatives add theirs after the projection."""
        if (projection := self.source.projection) is not None:
            x, weight, bias = projection
            if added.dtype is not weight.dtype:
                return None
            projection = x, weight, added if bias is None else bias + added
        dtype = torch.promote_types(self.dtype, added.dtype)
        return Logits.of(self, self.shape, dtype, computed, _Source(computed, projection))

    def _loss(self, target: Any, **options: Any) -> Tensor | None:
        """None for what only torch knows, which includes how to word an error."""
        if (
            type(target) is not Tensor
            or (target.shape, target.dtype, target.device)
            != (self.shape[:1], torch.int64, self.device)
            or self.dim() != 2
            or any(options.get(x) is not None for x in ("weight", "size_average", "reduce"))
        ):
            return None
        x, weight, bias = self.source.projection or (self.source.logits(), None, None)
        if weight is None and x.requires_grad:
            x = x.clone()  # backward reads it, and the caller may write to the logits before that
        names, x = ("reduction", "ignore_index", "label_smoothing"), x.flatten(0, -2)
        reduction, ignore_index, smoothing = (options[name] for name in names)
        is_sparse = weight is not None and _head.get().has_few_labels
        if is_sparse and reduction != "none" and can_pack(target):
            rows = (target != ignore_index).nonzero()[:, 0]
            x, target = x.index_select(0, rows), target[rows]
        loss = wide_loss(x, weight, bias, target, None, reduction, ignore_index, smoothing)
        return loss if autocasts(x) else loss.to(self.dtype)
