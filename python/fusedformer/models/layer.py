"""The fused forward of a Hugging Face encoder layer."""

from typing import Any

from torch import Tensor, nn

from fusedformer.models.fused_module import FusedModule
from fusedformer.nn import blocks
from fusedformer.nn.inspection import is_plain, is_tokenwise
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
        plan, x, parts = fusedformer_plan, hidden_states, self.family.layer.find(self)
        if plan is not None and plan.dropped is None:
            return self._encode(x, parts, plan.packing, first_only=self is plan.pooled_layer)
        if self.obstacle(parts, args, kwargs) is not None:
            x = super().forward(x, attention_mask, *args, **kwargs)
        elif plan is not None and plan.packing is not None and takes_packed_tokens(parts):
            return plan.packing.unpack(self._encode(plan.packing.pack(x), parts, plan.packing))
        else:
            x = self._encode(x, parts, attention_mask)
        return x if plan is None or plan.dropped is None else x.masked_fill(plan.dropped, 0)

    def feed_forward_chunk(self, x: Tensor) -> Tensor:
        """transformers' forward calls this, so a layer that is left to it is still half fused."""
        if self.family.layer.obstacle(self, self.family) is not None:
            return super().feed_forward_chunk(x)  # type: ignore[misc]
        return _feed_forward(x, self.family.layer.find(self))

    def obstacle(
        self, parts: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        """Why a call with these further arguments is left to transformers' forward, if it is."""
        if (reason := self.family.layer.obstacle(self, self.family)) is not None:
            return reason
        config = parts["attention"].config
        if parts["attention"].is_causal or any(arg is not None for arg in args):
            reason = "it is a decoder layer"
        elif config._attn_implementation not in ("sdpa", "eager"):
            reason = f"its attention is {config._attn_implementation!r}"
        elif requests(config, kwargs, "output_attentions"):
            reason = "attention weights are returned"
        for name in _ATTENTION_KEYWORDS:
            if name in kwargs and kwargs[name] is not None and kwargs[name] is not False:
                reason = reason or f"{name} is given"
        return reason and f"{reason} (its feed-forward and last norm are still fused)"

    def _encode(
        self,
        x: Tensor,
        parts: dict[str, Any],
        mask: Tensor | Packing | None,
        first_only: bool = False,
    ) -> Tensor:
        attention = parts["attention"]
        projections = parts["query"], parts["key"], parts["value"], parts["projection"]
        dropout_p = attention.dropout.p if attention.training else 0.0
        head_size, scale = getattr(attention, self.family.head_size), attention.scaling
        if (
            x.is_cpu
            and not first_only
            and dropout_p == 0
            and all(is_plain(part, nn.Linear) for part in projections)
        ):
            tail = blocks.LayerTail(
                parts["attention_dropout"],
                parts["norm1"],
                parts["expand"],
                parts["activation"],
                None,
                parts["contract"],
                parts["output_dropout"],
                parts["norm2"],
            )
            out = blocks.whole_layer(
                x, blocks.weights_and_biases(*projections), tail, mask, head_size, scale
            )
            if out is not None:
                return out

        if first_only and isinstance(mask, Packing):
            key, value = blocks.project(x, parts["key"]), blocks.project(x, parts["value"])
            x, mask = mask.first_queries(x)
            query = blocks.project(x, parts["query"])
        else:
            query, key, value = blocks.project_qkv(x, *projections[:3])
        context = blocks.attend(query, key, value, head_size, mask, dropout_p, scale)
        context = blocks.project(context, parts["projection"])
        return _feed_forward(
            blocks.add_norm(context, x, parts["attention_dropout"], parts["norm1"]), parts
        )


def takes_packed_tokens(parts: dict[str, Any]) -> bool:
    return all(name == "attention" or is_tokenwise(part) for name, part in parts.items())


def _feed_forward(x: Tensor, parts: dict[str, Any]) -> Tensor:
    out = blocks.feed_forward(x, parts["expand"], parts["activation"], None, parts["contract"])
    return blocks.add_norm(out, x, parts["output_dropout"], parts["norm2"])
