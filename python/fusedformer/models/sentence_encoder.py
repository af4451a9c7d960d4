"""sentence-transformers' `encode`, which pools real tokens and so cannot see padding."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from fusedformer.layers.inspection import global_observer, is_observed
from fusedformer.models.families import BY_MODULE
from fusedformer.models.families.paths import find
from fusedformer.models.fused_module import FusedModule
from fusedformer.models.heads import unobserved
from fusedformer.models.needed_tokens import NeededTokens, call_needing
from fusedformer.models.stack import FusedStack

# What is known to be blind to padding. Anything else is taken to see it.
_OPTIONS = frozenset(
    """batch_size chunk_size convert_to_numpy convert_to_tensor device inputs normalize_embeddings
    output_value pool precision processing_kwargs prompt prompt_name save_to_cpu sentences
    show_progress_bar task truncate_dim""".split()  # noqa: SIM905
)
_POOLING_MODES = {"cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"}
_AFTER_POOLING = ("Dense", "Dropout", "LayerNorm", "Normalize")
_POOLED = "sentence_embedding"


def library_name(cls: type) -> str | None:
    """The name of a class from sentence-transformers."""
    return cls.__name__ if cls.__module__.startswith("sentence_transformers.") else None


class FusedSentenceEncoder(FusedModule):
    # A pool's workers call `_inference` directly.
    _methods = ("encode", "_inference")

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        return self._embed(super().encode, args, kwargs)  # type: ignore[misc]

    def _inference(self, *args: Any, **kwargs: Any) -> Any:
        return self._embed(super()._inference, args, kwargs)  # type: ignore[misc]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Since 6.4 the library keeps this behind a property, which a pickle's entry would bypass.
        if "truncate_dim" in vars(self):
            self.truncate_dim = vars(self).pop("truncate_dim")

    def _embed(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        options = kwargs
        if len(args) > 1:
            options = inspect.signature(method).bind_partial(*args).arguments | kwargs
        is_blind = options.keys() <= _OPTIONS and options.get("output_value", _POOLED) == _POOLED
        stack = self.unseen_stack() if is_blind else None
        needed = NeededTokens.REAL
        if stack is not None:
            pooling: Any = list(self.children())[1]
            if _modes(pooling) == {"cls"} and pooling.include_prompt:
                needed = NeededTokens.FIRST_REAL
            elif _modes(pooling) == {"lasttoken"}:
                needed = NeededTokens.LAST_REAL
        return call_needing(stack, needed, partial(method, *args, **kwargs))

    def unseen_stack(self) -> FusedStack | None:
        """The stack, if its output goes straight to the library's own pooling."""
        steps: list[Any] = list(self.children())
        names = [library_name(type(step)) for step in steps]
        if (
            names[:2] != ["Transformer", "Pooling"]
            or any(name not in _AFTER_POOLING for name in names[2:])
            or any(getattr(step, "module_input_name", _POOLED) != _POOLED for step in steps[2:])
            or not _modes(steps[1]) <= _POOLING_MODES
            or not _gives_last_states(steps[0])
            or global_observer()
            or self.replaced_code(("encode",))
            or any(map(is_observed, (self, *steps)))
        ):
            return None
        model = steps[0].auto_model
        if type(model).__module__ == "peft.peft_model":
            wrappers = model, model.base_model
            if model.active_peft_config.is_prompt_learning or any(map(is_observed, wrappers)):
                return None
            model = model.get_base_model()
        family = BY_MODULE.get(type(model).__module__)
        path = family.bases.get(type(model).__name__) if family else None
        if path is None or is_observed(model):
            return None
        stack = unobserved(find(model, path))
        # If the prompt is all of a text, this reads the first position even where it is padding.
        reads_first = "cls" in _modes(steps[1]) and not steps[1].include_prompt
        return (
            None if stack is None or (reads_first and not stack._description.keeps_first) else stack
        )


def _modes(pooling: Any) -> set[str]:
    modes = getattr(pooling, "pooling_mode", ())
    return {modes} if isinstance(modes, str) else set(modes)


def _gives_last_states(transformer: Any) -> bool:
    return all(
        (route["method"], route["method_output_name"]) == ("forward", "last_hidden_state")
        for route in getattr(transformer, "modality_config", {}).values()
    )
