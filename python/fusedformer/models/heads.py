"""Task heads: the fused language-model head, and heads that read only the first token."""

import inspect
from typing import Any

from torch import Tensor

from fusedformer.models.encoder import FusedEncoder
from fusedformer.models.fused_module import FusedModule
from fusedformer.nn import blocks
from fusedformer.nn.inspection import is_observed


class FusedTokenHead(FusedModule):
    def forward(self, hidden_states: Tensor) -> Tensor:
        if self.family.token_head.obstacle(self, self.family) is not None:
            return super().forward(hidden_states)
        parts = self.family.token_head.find(self)
        x = blocks.project(hidden_states, parts["dense"], parts["activation"])
        return blocks.project(blocks.add_norm(x, None, None, parts["norm"]), parts["decoder"])


class FusedPoolingHead(FusedModule):
    """The word to the encoder travels with the call. So calling the base model directly, or from
    another thread, still computes every position."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.pooled_encoder() is not None:
            kwargs["fusedformer_pooled"] = True
        return super().forward(*args, **kwargs)

    def pooled_encoder(self) -> FusedEncoder | None:
        """The fused encoder, if nothing between it and this head sees more than the first token."""
        layout = self.family.pooling_head
        if layout.obstacle(self, self.family) is not None:
            return None
        encoder = layout.find(self)["encoder"]
        return encoder if isinstance(encoder, FusedEncoder) and not is_observed(encoder) else None

    @classmethod
    def own_attributes(cls, original: Any) -> dict[str, Any]:
        def forward(self: FusedPoolingHead, *args: Any, **kwargs: Any) -> Any:
            return cls.forward(self, *args, **kwargs)

        # Trainer and sentence-transformers choose what to pass from this signature.
        vars(forward)["__signature__"] = inspect.signature(original.forward)
        forward.__doc__ = original.forward.__doc__
        return {"forward": forward}
