"""Task heads: their products, and what they tell their stack about the output that they read."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.layers import binding
from fusedformer.layers.inspection import global_observer, is_observed, is_stock
from fusedformer.layers.memo import remembered
from fusedformer.layers.provenance import foreign_code_behind, is_library_function
from fusedformer.layers.steps import STEPS
from fusedformer.models.decoding import decode
from fusedformer.models.families import schema
from fusedformer.models.families.paths import find, why_unknown
from fusedformer.models.fused_module import FusedModule
from fusedformer.models.generation import returns_only_tokens
from fusedformer.models.language_model import FusedLanguageModel
from fusedformer.models.leaves import FusedProjection as FusedProjection  # as pickles name it
from fusedformer.models.logits import stand_in
from fusedformer.models.needed_tokens import NeededTokens, call_needing
from fusedformer.models.search import with_shortcuts
from fusedformer.models.stack import FusedStack
from fusedformer.ops import tracing


class FusedTokenHead(FusedModule):
    _description: schema.TokenHead

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        leaves = remembered(self, FusedTokenHead.bind)
        if global_observer() or isinstance(leaves, str):
            return super().forward(hidden_states, *args, **kwargs)
        dense, activation, norm, decoder = leaves
        x = STEPS.add_norm(STEPS.project(hidden_states, dense, activation), None, 0.0, norm)
        project = partial(STEPS.project, leaf=decoder)
        logits = None if tracing.active() else stand_in(decoder.module, x, project)
        return project(x) if logits is None else logits

    def bind(self) -> tuple[Any, ...] | str:
        """Or why it has to run its own code."""
        paths = self._description
        return (self.replaced_code() or why_unknown(self, paths.bypassed, self.family.module)) or (
            binding.projection(find(self, paths.dense)),
            binding.activation(find(self, paths.activation)),
            binding.norm(find(self, paths.norm)),
            binding.projection(find(self, paths.decoder)),
        )


class FusedPoolingHead(FusedModule):
    _description: schema.PoolingHead

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().forward, *args, **kwargs)
        stack = None if torch.compiler.is_compiling() else self.unseen_stack()
        needed = (
            None if stack is None else self._description.needs(self, self._by_name(args, kwargs))
        )
        return call_needing(stack, needed, run)

    def unseen_stack(self) -> FusedStack | None:
        """The stack, if nothing between it and this head sees more than the head does."""
        paths = self._description
        if self.replaced_code() or why_unknown(self, paths.between, self.family.module):
            return None
        if paths.reader is not None and not self._reads_first(find(self, paths.reader)):
            return None
        if not all(binding.is_tokenwise(find(self, path)) for path in paths.neighbours):
            return None
        return unobserved(find(self, paths.stack))

    def _reads_first(self, reader: Any) -> bool:
        if is_stock(reader, "peft.utils.other", ["ModulesToSaveWrapper"]):
            copies = reader.original_module, *reader.modules_to_save.values()
            return all(self._reads_first(copy) for copy in copies)
        return (
            is_stock(reader, self.family.module, [self._description.reader_class])
            and getattr(reader, "summary_type", "first") == "first"
        )


class FusedGenerator(FusedLanguageModel):
    _description: schema.Generator
    generation_config: Any
    _methods = ("forward", "generate", "_get_logits_processor")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        out = None
        if not torch.compiler.is_compiling() and not (args and self.replaced_code()):
            out = decode(self, self._by_name(args, kwargs))
        return super().forward(*args, **kwargs) if out is None else out

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().generate, *args, **kwargs)  # type: ignore[misc]
        is_blind = returns_only_tokens(self.generation_config, args, kwargs)
        needed = NeededTokens.REAL if self._description.has_encoder else NeededTokens.LAST
        return call_needing(self.unseen_stack() if is_blind else None, needed, run)

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        return with_shortcuts(super()._get_logits_processor(*args, **kwargs))  # type: ignore[misc]

    def unseen_stack(self) -> FusedStack | None:
        """The encoder, if only a decoder that masks its padding sees its output. Without one the
        decoder, if only the search does."""
        paths, call = self._description, {"encoder_hidden_states": True}
        decoder = find(self, paths.decoder)
        if (
            why_unknown(self, paths.between, self.family.module)
            or is_observed(self)
            or not self._searches_with_own_code()
            or not isinstance(decoder, FusedStack)
        ):
            return None
        if not paths.has_encoder:
            return unobserved(decoder)
        is_masked = paths.source is not None and not decoder.obstacle(call, decoder.bound(call))
        return unobserved(find(self, paths.source)) if is_masked else None

    def _searches_with_own_code(self) -> bool:
        # `generate` looks these searches up by name.
        entries = "generate", "_sample", "_beam_search"
        name = "prepare_inputs_for_generation"
        # PEFT puts a method of its own there, which calls the one that it found.
        wrapper = getattr(vars(self).get(name), "__self__", None)
        if getattr(wrapper, f"base_model_{name}", None) == getattr(type(self), name).__get__(self):
            is_pefts = is_library_function(vars(self)[name].__func__)
            return is_pefts and not foreign_code_behind(self, self.original, entries, name)
        return not self.replaced_code(entries)


def unobserved(stack: nn.Module) -> FusedStack | None:
    return stack if isinstance(stack, FusedStack) and not is_observed(stack) else None
