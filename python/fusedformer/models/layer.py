"""The fused forward of a Hugging Face encoder layer."""

from typing import Any

from torch import Tensor

from fusedformer.models.family import LayerParts, find
from fusedformer.models.fused_module import FusedModule, changed_container
from fusedformer.nn import blocks
from fusedformer.nn.inspection import is_tokenwise
from fusedformer.nn.packing import Packing

# Keywords that, when set, make transformers' attention do more than the fused one does.
_ATTENTION_KEYWORDS = (
    "cache",
    "past_key_values",
    "encoder_hidden_states",
    "position_bias",
    "softcap",
    "is_causal",
)


class PaddingPlan:
    """How an encoder wants its layers to skip padding in one call."""

    def __init__(
        self, packing: Packing | None, dropped: Tensor | None = None, pooled_layer: Any = None
    ) -> None:
        self.packing = packing
        # Given if layers get and return padded tokens, which are then zero here.
        self.dropped = dropped
        # The last layer, if nothing reads more of its output than each sample's first token.
        self.pooled_layer = pooled_layer


def requests(config: Any, kwargs: dict[str, Any], output: str) -> bool:
    """Whether a call returns this optional output. An index of 0 selects a hidden state."""
    value = kwargs[output] if output in kwargs else getattr(config, output, None)
    return value is not None and value is not False


class FusedLayer(FusedModule):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        *args: Any,
        fusedformer_plan: PaddingPlan | None = None,
        **kwargs: Any,
    ) -> Tensor:
        plan, x = fusedformer_plan, hidden_states
        if plan is not None and plan.dropped is None:
            return self._encode(x, plan.packing, first_only=self is plan.pooled_layer)
        if self.obstacle(args, kwargs) is not None:
            x = super().forward(x, attention_mask, *args, **kwargs)  # type: ignore[misc]
        elif plan is not None and plan.packing is not None and self.takes_packed_tokens():
            return plan.packing.unpack(self._encode(plan.packing.pack(x), plan.packing))
        else:
            x = self._encode(x, attention_mask)
        return x if plan is None else x.masked_fill(plan.dropped, 0)

    def feed_forward_chunk(self, x: Tensor) -> Tensor:
        """transformers' forward calls this, so a layer whose attention is left to it is half fused."""
        if changed_container(self, self.family, self.family.containers) is not None:
            return super().feed_forward_chunk(x)  # type: ignore[misc]
        return _feed_forward(x, self.parts())

    def parts(self) -> LayerParts:
        return LayerParts(*[find(self, path) for path in self.family.layer_parts])  # type: ignore[arg-type]

    def obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why a call with these further arguments is left to transformers' forward, if it is."""
        reason = changed_container(self, self.family, self.family.containers)
        if reason is not None:
            return reason
        attention = find(self, self.family.attention)  # type: ignore[arg-type]
        config = attention.config
        if attention.is_causal or any(arg is not None for arg in args):
            return "it is a decoder layer: only its feed-forward and last norm are fused"
        if config._attn_implementation not in ("sdpa", "eager"):
            return f"its attention is {config._attn_implementation!r}: only its feed-forward and last norm are fused"
        if requests(config, kwargs, "output_attentions"):
            return "attention weights are returned: only its feed-forward and last norm are fused"
        for name in _ATTENTION_KEYWORDS:
            if kwargs.get(name) is not None and kwargs[name] is not False:
                return f"{name} is given"
        return None

    def takes_packed_tokens(self) -> bool:
        return all(map(is_tokenwise, self.parts()))

    def _encode(self, x: Tensor, mask: Tensor | Packing | None, first_only: bool = False) -> Tensor:
        parts = self.parts()
        attention = find(self, self.family.attention)  # type: ignore[arg-type]
        if first_only and isinstance(mask, Packing):
            key, value = blocks.project(x, parts.key), blocks.project(x, parts.value)
            x, mask = mask.first_queries(x)
            query = blocks.project(x, parts.query)
        else:
            query, key, value = blocks.project_qkv(x, parts.query, parts.key, parts.value)
        dropout_p = attention.dropout.p if attention.training else 0.0
        head_size = getattr(attention, self.family.head_size)
        context = blocks.attend(query, key, value, head_size, mask, dropout_p, attention.scaling)
        del query, key, value  # so that the next results reuse their memory, while it is in cache
        context = blocks.project(context, parts.attention_output)
        x = blocks.add_norm(context, x, parts.attention_output_dropout, parts.attention_norm)
        return _feed_forward(x, parts)


def _feed_forward(x: Tensor, parts: LayerParts) -> Tensor:
    out = blocks.feed_forward(x, parts.expand, parts.activation, None, parts.contract)
    return blocks.add_norm(out, x, parts.output_dropout, parts.output_norm)
