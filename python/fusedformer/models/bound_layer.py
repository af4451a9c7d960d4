"""Binding a Hugging Face layer's modules to a description, by its family's paths."""

from typing import Any, NamedTuple

from torch import nn

from fusedformer.layers import binding
from fusedformer.layers.chain import Chain
from fusedformer.layers.description import (
    Attention,
    FeedForward,
    Layer,
    Opaque,
    Sublayer,
    takes_packed_tokens,
)
from fusedformer.models.families import schema
from fusedformer.models.families.paths import find, why_unknown


class Traits(NamedTuple):
    """What decides how a call's masks and options are read."""

    config: Any
    is_decoder: bool
    # For SDPA, transformers leaves out a mask that is only causal.
    implies_causal_mask: bool
    has_finite_mask: bool
    takes_position_bias: bool
    has_memory: bool


class BoundLayer(NamedTuple):
    chain: Chain
    traits: Traits
    takes_packed_tokens: bool
    # The attention that computes the stack's relative bias, if this layer has it.
    bias_module: Any


def bind(module: Any, has_memory: bool) -> BoundLayer | str:
    """Or why the layer has to run its own code."""
    paths: schema.Layer = module._description
    cross = paths.cross_attention if has_memory else None
    parts = [x for x in (paths.attention, cross, paths.feed_forward) if x is not None]
    obstacle = module.replaced_code()
    for part in parts:
        obstacle = obstacle or why_unknown(module, part.bypassed, module.family.module)
    if obstacle:
        return obstacle
    own = find(module, paths.attention.module)
    config = vars(own).get("config")
    if config is not None and config._attn_implementation not in ("sdpa", "eager"):
        return f"its attention is {config._attn_implementation!r}"

    layer = Layer(tuple(sublayer(module, part, part is cross) for part in parts))
    *attentions, last = (x.body for x in layer.sublayers)
    if any(isinstance(body.dropout, Opaque) for body in attentions):  # type: ignore[union-attr]
        return "the dropout of its attention weights has a hook or an unknown class"
    if (
        isinstance(last, FeedForward)
        and last.chunk_size
        and not takes_packed_tokens(layer.sublayers[-1])
    ):
        return "its feed-forward is chunked"
    is_decoder = bool(vars(own).get("is_causal"))
    traits = Traits(
        config,
        is_decoder,
        is_decoder and config is not None and config._attn_implementation == "sdpa",
        paths.finite_mask,
        "position_bias" in module._positional,
        cross is not None,
    )
    has_table = find(module, paths.attention.bias_table) is not None
    return BoundLayer(
        Chain([layer]), traits, takes_packed_tokens(layer), own if has_table else None
    )


def sublayer(module: Any, paths: schema.Sublayer, reads_memory: bool = False) -> Sublayer:
    layer: schema.Layer = module._description
    if isinstance(paths, schema.Attention):
        body: Attention | FeedForward = _attention(module, paths, reads_memory)
    else:
        body = _feed_forward(module, layer.feed_forward, layer.casts_hidden)
    norm = binding.norm(find(module, paths.norm))
    return Sublayer(
        body,
        binding.dropout(find(module, paths.dropout), module.training),
        norm if layer.norm_first else None,
        None if layer.norm_first else norm,
        layer.clamp if layer.clamps_sublayers or isinstance(body, FeedForward) else None,
    )


def _attention(layer: nn.Module, paths: schema.Attention, reads_memory: bool) -> Attention:
    module, head_size = find(layer, paths.module), find(layer, paths.head_size)
    dropout: Any = binding.dropout(find(layer, paths.weights_dropout), module.training)
    return Attention(
        tuple(binding.projection(find(layer, path)) for path in paths.projections),
        binding.projection(find(layer, paths.output)),
        head_size,
        head_size**-0.5 if paths.scale is None else find(layer, paths.scale),
        dropout,
        reads_memory,
        vars(module).get("layer_idx"),
    )


def _feed_forward(layer: nn.Module, paths: schema.FeedForward, casts_hidden: bool) -> FeedForward:
    up = find(layer, paths.up)
    return FeedForward(
        binding.projection(find(layer, paths.expand)),
        binding.activation(find(layer, paths.activation)),
        binding.dropout(find(layer, paths.hidden_dropout), layer.training),
        binding.projection(find(layer, paths.contract)),
        None if up is None else binding.projection(up),
        find(layer, paths.chunk_size) or 0,
        casts_hidden,
    )
