"""transformers' pipelines that discard what a model gives for padding."""

import sys
from abc import ABC
from functools import partial
from typing import Any

from torch import nn

from fusedformer.layers.activations import activation_name
from fusedformer.layers.binding import is_tokenwise
from fusedformer.layers.inspection import is_observed
from fusedformer.models.families import BY_MODULE
from fusedformer.models.fused_module import Fused
from fusedformer.models.needed_tokens import NeededTokens, call_needing
from fusedformer.models.stack import FusedStack

_PACKAGE = "transformers.pipelines."
# A pipeline, and the heads that it runs, which treat every token alike in every family.
_HEADS = {
    "TokenClassificationPipeline": "ForTokenClassification",
    "FillMaskPipeline": "ForMaskedLM",
}
_STEPS = ("_forward", "forward", "postprocess", "get_iterator", "run_single")


def is_pipeline(value: Any) -> bool:
    base = getattr(sys.modules.get(f"{_PACKAGE}base"), "Pipeline", None)
    return base is not None and isinstance(value, base)


def discards_padding(pipeline: Any) -> bool:
    cls = type(pipeline)
    return cls.__name__ in _HEADS and cls.__module__.startswith(_PACKAGE)


class FusedPipeline(ABC, Fused):
    """An instance can only take a class whose first base is, like its own, an ABC."""

    model: Any
    _methods = ("_forward",)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(super()._forward, *args, **kwargs)  # type: ignore[misc]
        stack = self.unseen_stack() if _is_postprocessed() else None
        return call_needing(stack, NeededTokens.REAL, run)

    def unseen_stack(self) -> FusedStack | None:
        """The stack, if only the library's own head and postprocessing read its output."""
        model, source = self.model, type(self.model).__module__
        if (
            source not in BY_MODULE
            or not type(model).__name__.endswith(_HEADS[self.original.__name__])
            or self.replaced_code(_STEPS)
        ):
            return None
        stacks = [module for module in model.modules() if isinstance(module, FusedStack)]
        if len(stacks) != 1 or is_observed(stacks[0]):
            return None
        inside = set(stacks[0].modules())
        is_blind = all(_is_known(x, source) for x in model.modules() if x not in inside)
        return stacks[0] if is_blind else None


def _is_known(module: nn.Module, source: str) -> bool:
    if type(module).__module__ == source:
        return not is_observed(module)
    return is_tokenwise(module) or activation_name(module) is not None


def _is_postprocessed() -> bool:
    """Somebody who calls the pipeline's `forward` gets the logits of every position."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(
        (_PACKAGE, "fusedformer.")
    ):
        if frame.f_code.co_name in ("run_single", "__next__"):
            return True
        frame = frame.f_back
    return False
