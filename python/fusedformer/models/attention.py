"""The attention sublayers of a Hugging Face layer: projections, cache, bias and mask."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.models.fused_module import Call
from fusedformer.models.layout import Parts
from fusedformer.nn import blocks
from fusedformer.nn.packing import Packing
from fusedformer.ops.attention import attend_in_any_layout


def cache_of(call: Call) -> Any:
    cache = call.get("cache")
    return call.get("past_key_values") if cache is None else cache


def cache_obstacle(cache: Any, has_memory: bool) -> str | None:
    halves = [cache]
    if hasattr(cache, "cross_attention_cache"):
        halves += cache.self_attention_cache, cache.cross_attention_cache
    elif has_memory:
        return "its cache has no half for cross-attention"
    for half in halves:
        if type(half).__module__ != "transformers.cache_utils":
            return f"its cache is a {type(half).__name__}"
    return None


def dropout_rate(parts: Parts) -> float:
    """Of the attention weights."""
    dropout = parts["weights_dropout"]
    if isinstance(dropout, torch.nn.Module):
        return blocks.dropout_rate(dropout) or 0.0
    return dropout if parts["module"].training else 0.0


def project_inputs(x: Tensor, source: Tensor, parts: Parts) -> Sequence[Tensor]:
    """Queries from `x`, and keys and values from `source`."""
    if "stacked" not in parts:
        if source is x:
            return blocks.project_qkv(x, parts["query"], parts["key"], parts["value"])
        key, value = blocks.project(source, parts["key"]), blocks.project(source, parts["value"])
        return blocks.project(x, parts["query"]), key, value
    if parts["query"] is None:
        return blocks.project(x, parts["stacked"]).chunk(3, -1)
    return blocks.project(x, parts["query"]), *blocks.project(source, parts["stacked"]).chunk(2, -1)


def relative_table(parts: Parts, length: int) -> Tensor:
    """T5's bias for `varlen_attention`: the row of a query with `length - 1` keys each side."""
    bias = parts["module"].compute_bias(1, 2 * length - 1, past_seen_tokens=length - 1)
    return bias[0, :, 0].contiguous()


def attend_packed(
    x: Tensor, source: Tensor, parts: Parts, packing: Packing, table: Tensor | None
) -> Tensor:
    query, key, value = project_inputs(x, source, parts)
    options = dropout_rate(parts), parts.get("scale"), table
    context = blocks.attend(query, key, value, parts["head_size"], packing, *options)
    return blocks.project(context, parts["output"])


class PaddedAttention:
    """One call's attention over padded samples. With `packing`, its tokens come and go packed, and
    are padded only between the projections."""

    def __init__(self, call: Call, packing: Packing | None, finite_mask: bool) -> None:
        self.call, self.packing, self.finite_mask = call, packing, finite_mask
        self.cache = cache_of(call)

    def to_self(self, x: Tensor, source: Tensor, parts: Parts) -> Tensor:
        """Leaves a relative bias that it computes in the call, for the layers that follow."""
        call, module = self.call, parts["module"]
        query, key, value = (
            self._by_heads(self._padded(y), parts) for y in project_inputs(x, source, parts)
        )
        cache = getattr(self.cache, "self_attention_cache", self.cache)
        mask, bias = call.get("attention_mask"), call.get("position_bias")
        computes_bias = bias is None and parts.get("bias_table") is not None
        seen = cache.get_seq_length(module.layer_idx) if computes_bias and cache is not None else 0
        if isinstance(seen, Tensor):
            seen = seen.clone()  # a static cache counts in place
        if cache is not None:
            key, value = cache.update(key, value, module.layer_idx)
        queries, keys = query.shape[2], key.shape[2]
        if computes_bias:
            bias = module.compute_bias(queries, keys, query.device, seen).contiguous()
            call["position_bias"] = bias
        if source is not x:  # only the first token is a query
            mask, bias = (None if y is None else y[..., :1, :] for y in (mask, bias))
        is_causal = mask is None and bool(queries > 1) and implies_causal_mask(module)
        if is_causal and bias is not None:
            mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril()
            is_causal = False
        return self._attend(query, key, value, parts, mask, bias, is_causal)

    def to_memory(self, x: Tensor, parts: Parts) -> Tensor:
        call, cache, index = self.call, self.cache, parts["module"].layer_idx
        if cache is not None and cache.is_updated.get(index):
            stored = cache.cross_attention_cache.layers[index]
            query, key, value = blocks.project(x, parts["query"]), stored.keys, stored.values
        else:
            query, key, value = project_inputs(x, call["encoder_hidden_states"], parts)
            key, value = self._by_heads(key, parts), self._by_heads(value, parts)
            if cache is not None:
                key, value = cache.cross_attention_cache.update(key, value, index)
                cache.is_updated[index] = True
        mask, bias = call.get("encoder_attention_mask"), call.get("encoder_decoder_position_bias")
        query = self._by_heads(self._padded(query), parts)
        return self._attend(query, key, value, parts, mask, bias, False)

    def _padded(self, x: Tensor) -> Tensor:
        return x if self.packing is None else self.packing.unpack(x)

    @staticmethod
    def _by_heads(x: Tensor, parts: Parts) -> Tensor:
        samples, tokens, width = x.shape
        size = parts["head_size"]
        return x.view(samples, tokens, width // size, size).transpose(1, 2)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        parts: Parts,
        mask: Tensor | None,
        bias: Tensor | None,
        is_causal: bool,
    ) -> Tensor:
        if mask is None:
            mask = bias
        elif mask.dtype != torch.bool:
            mask = mask if bias is None else mask + bias
        elif bias is not None or self.finite_mask:
            bias = query.new_zeros(()) if bias is None else bias
            mask = torch.where(mask, bias, torch.finfo(bias.dtype).min)
        scale = parts.get("scale")
        context = attend_in_any_layout(
            query, key, value, mask, dropout_rate(parts), is_causal, scale
        )
        context = context.transpose(1, 2).flatten(2)
        context = context if self.packing is None else self.packing.pack(context)
        return blocks.project(context, parts["output"])


def is_decoder(module: Any) -> bool:
    return bool(vars(module).get("is_causal"))


def implies_causal_mask(module: Any) -> bool:
    """For SDPA, transformers leaves out a mask that is only causal."""
    return is_decoder(module) and module.config._attn_implementation == "sdpa"
