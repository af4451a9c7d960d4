"""Task heads: their products, and what they tell their stack about the output that they read."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from fusedformer.models.family import PoolingHead
from fusedformer.models.fused_module import FusedModule
from fusedformer.models.generation import returns_only_tokens
from fusedformer.models.reading import Reading, call_reading
from fusedformer.models.stack import FusedStack
from fusedformer.nn import blocks
from fusedformer.nn.inspection import global_observer, is_observed, is_stock
from fusedformer.nn.provenance import foreign_code_behind, is_library_function
from fusedformer.ops.linear import linear


class FusedProjection(FusedModule):
    """An `nn.Linear` that a head's own forward calls."""

    def forward(self, input: Tensor) -> Tensor:
        if global_observer() or self.replaced_code():
            return super().forward(input)
        return linear(input, *blocks.weights_and_biases(self))


class FusedTokenHead(FusedModule):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        parts, obstacle = self._description.layout.read(self, self.family.module)
        if obstacle is not None or self.replaced_code():
            return super().forward(hidden_states, *args, **kwargs)
        x = blocks.project(hidden_states, parts["dense"], parts["activation"])
        return blocks.project(blocks.add_norm(x, None, None, parts["norm"]), parts["decoder"])


class FusedPoolingHead(FusedModule):
    _description: PoolingHead

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().forward, *args, **kwargs)
        return call_reading(self.unseen_stack(), Reading.FIRST, run)

    def unseen_stack(self) -> FusedStack | None:
        """The stack, if nothing between it and this head sees more than the first token."""
        parts, obstacle = self._description.layout.read(self, self.family.module)
        if obstacle is not None or self.replaced_code():
            return None
        if "reader" in parts and not self._reads_first(parts["reader"]):
            return None
        return unobserved(parts["stack"])

    def _reads_first(self, reader: Any) -> bool:
        if is_stock(reader, "peft.utils.other", ["ModulesToSaveWrapper"]):
            copies = reader.original_module, *reader.modules_to_save.values()
            return all(self._reads_first(copy) for copy in copies)
        return (
            is_stock(reader, self.family.module, [str(self._description.reader_class)])
            and getattr(reader, "summary_type", "first") == "first"
        )


class FusedGenerator(FusedModule):
    generation_config: Any
    _methods = ("generate",)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().generate, *args, **kwargs)  # type: ignore[misc]
        is_blind = returns_only_tokens(self.generation_config, args, kwargs)
        return call_reading(self.unseen_stack() if is_blind else None, Reading.REAL, run)

    def unseen_stack(self) -> FusedStack | None:
        """The encoder, if only a decoder that masks its padding sees its output."""
        parts, obstacle = self._description.layout.read(self, self.family.module)
        decoder = parts["decoder"]
        if (
            obstacle is not None
            or is_observed(self)
            or not self._searches_with_own_code()
            or not isinstance(decoder, FusedStack)
            or decoder.check_layers({"encoder_hidden_states": True})[1] is not None
        ):
            return None
        return unobserved(parts["stack"])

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
