"""Reading what a Hugging Face layer's call asks of its attention: cache, masks and positions."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.context import Context, Distances, Mask
from fusedformer.layers.inspection import output_collector
from fusedformer.layers.packing import Packing, can_pack
from fusedformer.models.bound_layer import BoundLayer, Traits
from fusedformer.models.cache import SOURCE, TransformersCache
from fusedformer.models.fused_module import Call


def cache_of(call: Call) -> Any:
    cache = call.get("cache")
    return call.get("past_key_values") if cache is None else cache


def requests(config: Any, call: Call, output: str) -> bool:
    """Whether a call returns this optional output."""
    # Not every model tells its layers what transformers' hooks are collecting from them.
    collector = output_collector()
    collected = collector.global_var if torch.compiler.is_compiling() else collector.get()
    if collected is not None and output in collected:
        return True
    name = f"output_{output}"
    value = call[name] if name in call else getattr(config, name, None)
    return value is not None and value is not False  # an index of 0 selects a hidden state


def call_obstacle(traits: Traits, call: Call) -> str | None:
    """Why this call of a layer is left to transformers, if it is."""
    config = traits.config
    if requests(config, call, "attentions"):
        return "attention weights are returned"
    is_causal = call.get("is_causal", None if config is None else vars(config).get("is_causal"))
    if is_causal not in (None, traits.is_decoder) and not (
        traits.takes_is_causal and "is_causal" in call
    ):
        return f"is_causal is set to {is_causal}"
    if call.get("softcap") is not None:
        return "softcap is given"
    if call.get("position_bias") is not None and not traits.takes_position_bias:
        return "position_bias is given"
    if call.get("query_states") is not None:
        return "query_states is given"
    if traits.span and "rel_embeddings" in call and call.get("relative_pos") is None:
        return "relative_pos is not given"
    if (distances := call.get("relative_pos")) is not None and distances.shape[:-2] not in (
        (),
        (1,),
    ):
        return "relative_pos differs between samples"
    if (cache := cache_of(call)) is None:
        return None
    if not traits.is_decoder:
        return "an encoder layer is given a cache"
    halves = [cache]
    if hasattr(cache, "cross_attention_cache"):
        halves += cache.self_attention_cache, cache.cross_attention_cache
    elif traits.has_memory:
        return "its cache has no half for cross-attention"
    for half in halves:
        if type(half).__module__ != SOURCE:
            return f"its cache is a {type(half).__name__}"
    return None


def position_bias(bound: BoundLayer, call: Call, length: int, packed: Packing | None) -> Any:
    """The relative bias that earlier layers pass on, or else T5's from this layer's table. For
    `packed` attention that is the row of a query with `max_q - 1` keys on each side."""
    module, bias = bound.bias_module, call.get("position_bias")
    if module is None or bias is not None:
        return bias
    if packed is not None:
        reach = packed.max_q - 1
        return module.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)[0, :, 0].contiguous()
    cache, mask = cache_of(call), call.get("attention_mask")
    seen = 0 if cache is None else TransformersCache(cache).own.get_seq_length(module.layer_idx)
    keys = int(seen) + length if mask is None else mask.shape[-1]
    return module.compute_bias(length, keys, call["hidden_states"].device, seen).contiguous()


def context_of(
    traits: Traits, call: Call, mask: Mask, packing: Packing | None, is_varlen: bool
) -> Context:
    if is_varlen:
        return Context(mask, packing, packs_attention=True)
    memory, memory_mask, cache = None, None, cache_of(call)
    if traits.has_memory:
        memory, bias = call["encoder_hidden_states"], call.get("encoder_decoder_position_bias")
        memory_mask = _merged(
            call.get("encoder_attention_mask"), bias, traits, call["hidden_states"]
        )
    return Context(
        mask,
        packing,
        memory=memory,
        memory_mask=Mask(memory_mask),
        cache=None if cache is None else TransformersCache(cache),
    )


def mask_of(traits: Traits, call: Call, bias: Any, length: int, is_varlen: bool) -> Mask:
    """For the layer's self-attention. Packed sequences need none for their padding."""
    x, mask = call["hidden_states"], call.get("attention_mask")
    is_causal = bool(call.get("is_causal")) if traits.takes_is_causal else traits.is_decoder
    if is_varlen:
        return Mask(bias, is_causal)
    if traits.span is not None:
        return Mask(call["attention_mask"].bool(), distances=_distances(call, traits.span))
    is_causal = is_causal and mask is None and traits.omits_causal_mask and bool(length > 1)
    if is_causal and bias is not None:
        mask = torch.ones(bias.shape[-2:], dtype=torch.bool, device=x.device).tril()
        is_causal = False
    return Mask(_merged(mask, bias, traits, x), is_causal)


def with_angles(mask: Mask, call: Call, packing: Packing | None) -> Mask:
    cos, sin = call["position_embeddings"]
    if packing is not None:
        cos, sin = (packing.pack(x.expand(packing.samples, -1, -1)) for x in (cos, sin))
    return mask._replace(angles=(cos, sin))


def _distances(call: Call, span: int) -> Distances | None:
    if span == 0:
        return None
    embeddings = call["rel_embeddings"][: 2 * span]
    ahead = call["relative_pos"].to(embeddings.device, torch.long)
    ahead = ahead.reshape(ahead.shape[-2:])
    rows = torch.stack([span + ahead, span - ahead.t()]).clamp_(0, 2 * span - 1)
    if rows.is_cpu and can_pack(rows):
        # Every layer projects these rows, and a short text reaches few of them.
        first, last = map(int, rows.aminmax())
        embeddings, rows = embeddings[first : last + 1], rows - first
    return Distances(embeddings, rows[0], rows[1])


def _merged(mask: Tensor | None, bias: Tensor | None, traits: Traits, x: Tensor) -> Tensor | None:
    if mask is None:
        return bias
    if mask.dtype != torch.bool:
        return mask if bias is None else mask + bias
    if bias is None and not traits.has_finite_mask:
        return mask
    if bias is None:
        # Float32 suits queries of any dtype, as under autocast or after T5's float32 product.
        bias = x.new_zeros((), dtype=torch.promote_types(x.dtype, torch.float32))
    return torch.where(mask, bias, torch.finfo(bias.dtype).min)
