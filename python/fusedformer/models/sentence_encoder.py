"""sentence-transformers' `encode`, which pools real tokens and so cannot see padding."""

import inspect
from functools import partial
from typing import Any

from fusedformer.models.families import BY_MODULE
from fusedformer.models.fused_module import FusedModule
from fusedformer.models.heads import unobserved
from fusedformer.models.reading import Reading, call_reading
from fusedformer.models.stack import FusedStack
from fusedformer.nn.inspection import has_global_hooks, is_observed

_AFTER_POOLING = ("Dense", "Dropout", "LayerNorm", "Normalize")


def library_name(cls: type) -> str | None:
    """The name of a class from sentence-transformers."""
    return cls.__name__ if cls.__module__.startswith("sentence_transformers.") else None


class FusedSentenceEncoder(FusedModule):
    _public_method = "encode"

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        encode = super().encode  # type: ignore[misc]
        if len(args) > 1:
            output = inspect.signature(encode).bind_partial(*args).arguments | kwargs
        else:
            output = kwargs
        wanted = output.get("output_value", "sentence_embedding")
        if wanted != "sentence_embedding" or (stack := self.unseen_stack()) is None:
            return encode(*args, **kwargs)
        pooling: Any = list(self.children())[1]
        is_first = getattr(pooling, "pooling_mode", None) == "cls" and pooling.include_prompt
        reading = Reading.FIRST_REAL if is_first else Reading.REAL
        return call_reading(stack, reading, partial(encode, *args, **kwargs), once=False)

    def unseen_stack(self) -> FusedStack | None:
        """The stack, if its output goes straight to the library's own pooling."""
        steps: list[Any] = list(self.children())
        names = [library_name(type(step)) for step in steps]
        if (
            names[:2] != ["Transformer", "Pooling"]
            or any(name not in _AFTER_POOLING for name in names[2:])
            or has_global_hooks()
            or any(map(is_observed, (self, *steps)))
        ):
            return None
        model = steps[0].auto_model
        is_adapted = type(model).__module__ == "peft.peft_model" and not is_observed(model)
        if is_adapted and not model.active_peft_config.is_prompt_learning:
            model = model.get_base_model()
        family = BY_MODULE.get(type(model).__module__)
        layout = family.bases.get(type(model).__name__) if family else None
        if layout is None or is_observed(model):
            return None
        return unobserved(layout.find(model)["stack"])
