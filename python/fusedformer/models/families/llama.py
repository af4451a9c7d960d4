"""Llama, and the families that have its layers: some with windows, and some with more norms."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fusedformer.layers.packing import can_pack
from fusedformer.layers.provenance import is_library_function
from fusedformer.models.families.schema import (
    Attention,
    Family,
    FeedForward,
    Generator,
    Layer,
    PoolingHead,
    RotaryStack,
)
from fusedformer.models.needed_tokens import NeededTokens
from fusedformer.reference.window import Window

PARAMETERS = ("position_embeddings", "position_ids", "x")


def attention(prefix: str) -> Attention:
    return Attention(
        bypassed={"self_attn": f"{prefix}Attention"},
        norm="input_layernorm",
        module="self_attn",
        projections=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        head_size="self_attn.head_dim",
        scale="self_attn.scaling",
        weights_dropout="self_attn.attention_dropout",
        output="self_attn.o_proj",
        is_rotary=True,
    )


def feed_forward(prefix: str) -> FeedForward:
    return FeedForward(
        bypassed={"mlp": f"{prefix}MLP"},
        norm="post_attention_layernorm",
        expand="mlp.gate_proj",
        activation="mlp.act_fn",
        up="mlp.up_proj",
        contract="mlp.down_proj",
    )


def configured_layers(stack: Any) -> list[Any]:
    """Lowering this number in the config is a usual way to cut a model short."""
    return list(stack.layers)[: stack.config.num_hidden_layers]


def _causal_window(config: Any) -> Window | None:
    return None if config.sliding_window is None else (config.sliding_window - 1, -1)


def _gemma_window(config: Any) -> Window | None:
    if not config.use_bidirectional_attention:
        return _causal_window(config)
    # The versions that have this function leave out the window's two ends.
    is_strict = hasattr(sys.modules[GEMMA3.module], "_bidirectional_window_overlay")
    return config.sliding_window - is_strict, config.sliding_window - is_strict


def _classifier_needs(head: Any, call: dict[str, Any]) -> NeededTokens | None:
    """It reads the last token that is not the padding token, whatever the mask says."""
    ids: Any = call.get("input_ids")
    config, mask = head.config, call.get("attention_mask")
    returns_cache = config.use_cache if call.get("use_cache") is None else call["use_cache"]
    if returns_cache or any(call.get(name) is not None for name in ("cache", "past_key_values")):
        return None
    loss = None if call.get("labels") is None else head.loss_function
    if loss and not (
        is_library_function(loss) and loss.__name__ == "ForSequenceClassificationLoss"
    ):
        return None
    if (
        not can_pack(ids)
        or ids.dim() != 2
        or (mask is not None and getattr(mask, "shape", None) != ids.shape)
    ):
        return None
    places = torch.arange(1, ids.shape[1] + 1, device=ids.device)
    pad = config.pad_token_id
    read = places[-1:] if pad is None else (places * (ids != pad)).amax(1)
    last_real = places[-1:] if mask is None else (places * (mask.to(ids.device) != 0)).amax(1)
    return NeededTokens.LAST_REAL if ((read == last_real) & (read > 0)).all() else None


def _capped(model: Any, logits: torch.Tensor) -> torch.Tensor:
    cap = model.config.final_logit_softcapping
    return logits if cap is None else torch.tanh(logits / cap) * cap


_GENERATOR = Generator(
    decoder="model",
    norm="model.norm",
    output_class="CausalLMOutputWithPast",
    embed=lambda stack, ids, *_: stack.embed_tokens(ids),
    angles=lambda stack, x, positions, _: stack.rotary_emb(x, position_ids=positions),
)
_GEMMA_GENERATOR = replace(
    _GENERATOR, angles=lambda stack, *args: stack.rotary_emb(*args), finish=_capped
)


def _family(
    name: str,
    prefix: str,
    layer: Callable[[str], Layer],
    window: Callable[[Any], Window | None] = lambda config: None,
    has_layer_types: bool = False,
    model: str = "",
    generator: Generator = _GENERATOR,
) -> Family:
    stack = RotaryStack(
        configured_layers, ("norm",), window=window, has_layer_types=has_layer_types
    )
    classifier = PoolingHead({}, "model", neighbours=("score",), needs=_classifier_needs)
    classes: dict[str, Any] = {
        f"{prefix}DecoderLayer": layer(prefix),
        f"{prefix}{model}Model": stack,
        f"{prefix}{model}ForSequenceClassification": classifier,
        f"{prefix}ForCausalLM": generator,
    }
    return Family(name, prefix.lower(), classes, {f"{prefix}{model}Model": ""}, PARAMETERS)


def _layer(prefix: str) -> Layer:
    return Layer(attention(prefix), feed_forward(prefix), norm_first=True)


def _with_head_norms(prefix: str) -> Layer:
    normed = replace(attention(prefix), query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    return replace(_layer(prefix), attention=normed)


def _gemma_layer(prefix: str) -> Layer:
    layer = _with_head_norms(prefix)
    return Layer(
        replace(layer.attention, branch_norm="post_attention_layernorm"),
        replace(
            layer.feed_forward,
            norm="pre_feedforward_layernorm",
            branch_norm="post_feedforward_layernorm",
        ),
        norm_first=True,
        unless=("self_attn.attn_logit_softcapping?",),
    )


LLAMA = _family("Llama", "Llama", _layer)
MISTRAL = _family("Mistral", "Mistral", _layer, _causal_window)
QWEN2 = _family("Qwen2", "Qwen2", _layer, _causal_window, has_layer_types=True)
QWEN3 = _family("Qwen3", "Qwen3", _with_head_norms, _causal_window, has_layer_types=True)
GEMMA3 = _family(
    "Gemma 3",
    "Gemma3",
    _gemma_layer,
    _gemma_window,
    has_layer_types=True,
    model="Text",
    generator=_GEMMA_GENERATOR,
)
