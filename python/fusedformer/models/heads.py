"""Task heads: their products, and what they tell their stack about the output that they read."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from fusedformer.models.attention import cache_of
from fusedformer.models.family import PoolingHead
from fusedformer.models.fused_module import FusedModule
from fusedformer.models.reading import Reading, call_reading
from fusedformer.models.stack import FusedStack
from fusedformer.nn import blocks
from fusedformer.nn.inspection import is_observed, is_stock
from fusedformer.ops.linear import linear


class FusedProjection(FusedModule):
    """An `nn.Linear` that a head's own forward calls."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, *blocks.weights_and_biases(self))


class FusedTokenHead(FusedModule):
    def forward(self, hidden_states: Tensor) -> Tensor:
        parts, obstacle = self._description.layout.read(self, self.family.module)
        if obstacle is not None:
            return super().forward(hidden_states)
        x = blocks.project(hidden_states, parts["dense"], parts["activation"])
        return blocks.project(blocks.add_norm(x, None, None, parts["norm"]), parts["decoder"])


class FusedPoolingHead(FusedModule):
    _description: PoolingHead
    _public_method = "forward"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().forward, *args, **kwargs)
        return call_reading(self.unseen_stack(), Reading.FIRST, run)

    def unseen_stack(self) -> FusedStack | None:
        """The stack, if nothing between it and this head sees more than the first token."""
        parts, obstacle = self._description.layout.read(self, self.family.module)
        if obstacle is not None or ("reader" in parts and not self._reads_first(parts["reader"])):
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
    _public_method = "generate"

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().generate, *args, **kwargs)  # type: ignore[misc]
        stack = self.unseen_stack() if self._returns_only_tokens(args, kwargs) else None
        return call_reading(stack, Reading.REAL, run)

    def unseen_stack(self) -> FusedStack | None:
        """The encoder, if only a decoder that masks its padding sees its output."""
        parts, obstacle = self._description.layout.read(self, self.family.module)
        if obstacle is not None or any(map(is_observed, self.modules())):
            return None
        return unobserved(parts["stack"])

    def _returns_only_tokens(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A cache or a dictionary of outputs would show the source's padded positions."""
        configs = self.generation_config, kwargs.get("generation_config"), *args[1:2]
        return not (
            kwargs.get("return_dict_in_generate")
            or any(getattr(config, "return_dict_in_generate", False) for config in configs)
            or cache_of(kwargs) is not None
            or any(kwargs.get(name) is not None for name in ("encoder_outputs", "custom_generate"))
        )


def unobserved(stack: nn.Module) -> FusedStack | None:
    return stack if isinstance(stack, FusedStack) and not is_observed(stack) else None
