"""Binding a Hugging Face layer's modules to a description, by its family's paths."""

from typing import Any, NamedTuple

from torch import nn

from fusedformer.layers import binding
from fusedformer.layers.chain import Chain
from fusedformer.layers.description import (
    Attention,
    Dense,
    Disentangled,
    FeedForward,
    Layer,
    Norm,
    NormKind,
    Opaque,
    Sublayer,
    takes_packed_tokens,
)
from fusedformer.models.families import schema
from fusedformer.models.families.paths import find, first_present, why_unknown


class Traits(NamedTuple):
    """What decides how a call's masks and options are read."""

    config: Any
    is_decoder: bool
    # For SDPA, transformers leaves out a mask that is only causal.
    omits_causal_mask: bool
    has_finite_mask: bool
    takes_position_bias: bool
    has_memory: bool
    takes_is_causal: bool
    is_rotary: bool
    # For DeBERTa, half the rows of its table of distances; 0 if it has none.
    span: int | None


class BoundLayer(NamedTuple):
    chain: Chain
    traits: Traits
    takes_packed_tokens: bool
    # The attention that computes the stack's relative bias, if this layer has it.
    bias_module: Any


class _MustBeCalled(Exception):
    """A part has a hook or an unknown class, and only the layer's own code can call it as usual."""


def decodes(attention: nn.Module) -> bool:
    """TrOCR's attention has only the second attribute."""
    state = vars(attention)
    return bool(state["is_causal"] if "is_causal" in state else state.get("is_decoder"))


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
    if extra := first_present(module, paths.unless):
        return f"it has {extra}"
    own = find(module, paths.attention.module)
    config = vars(own).get("config")
    if config is not None and config._attn_implementation not in ("sdpa", "eager"):
        return f"its attention is {config._attn_implementation!r}"

    try:
        layer = Layer(tuple(sublayer(module, part, part is cross) for part in parts))
    except _MustBeCalled as reason:
        return str(reason)
    last = layer.sublayers[-1].body
    if (
        isinstance(last, FeedForward)
        and last.chunk_size
        and not takes_packed_tokens(layer.sublayers[-1])
    ):
        return "its feed-forward is chunked"
    is_decoder = decodes(own)
    traits = Traits(
        config,
        is_decoder,
        config is not None and config._attn_implementation == "sdpa",
        paths.finite_mask,
        "position_bias" in module._positional,
        cross is not None,
        paths.takes_is_causal,
        paths.attention.is_rotary,
        vars(own).get("pos_ebd_size", 0) if paths.attention.is_disentangled else None,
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
    norm = binding.optional_norm(find(module, paths.norm))
    scale = None if paths.layer_scale is None else binding.scale(find(module, paths.layer_scale))
    dropout = binding.dropout(find(module, paths.dropout), module.training)
    drop_path = binding.dropout(find(module, paths.drop_path))
    if dropout and (drop_path or (scale is not None and isinstance(dropout, Opaque))):
        raise _MustBeCalled("it has a dropout before its layer scale")
    if norm is None and not layer.norm_first:
        norm = binding.opaque(find(module, paths.norm))
    return Sublayer(
        body,
        dropout or drop_path,
        norm if layer.norm_first else None,
        None if layer.norm_first else norm,
        layer.clamp if layer.clamps_sublayers or isinstance(body, FeedForward) else None,
        binding.optional_norm(find(module, paths.branch_norm)),
        scale,
    )


def _attention(layer: nn.Module, paths: schema.Attention, reads_memory: bool) -> Attention:
    module, head_size = find(layer, paths.module), find(layer, paths.head_size)
    dropout = binding.dropout(find(layer, paths.weights_dropout), module.training)
    if isinstance(dropout, Opaque):
        raise _MustBeCalled("the dropout of its attention weights has a hook or an unknown class")
    attention = Attention(
        tuple(binding.projection(find(layer, path)) for path in paths.projections),
        binding.projection(find(layer, paths.output)),
        head_size,
        head_size**-0.5 if paths.scale is None else find(layer, paths.scale),
        dropout,
        reads_memory,
        vars(module).get("layer_idx"),
        _head_norm(layer, paths.query_norm),
        _head_norm(layer, paths.key_norm),
    )
    return _disentangled(module, attention) if paths.is_disentangled else attention


def _head_norm(layer: nn.Module, path: str | None) -> Norm | None:
    norm = binding.optional_norm(find(layer, path))
    if isinstance(norm, Opaque) or (
        norm is not None and (norm.kind is NormKind.LAYER or norm.module.weight is None)
    ):
        raise _MustBeCalled(f"{path} has a hook or an unknown class")
    return norm


def _disentangled(module: Any, attention: Attention) -> Attention:
    kinds = [kind for kind in ("c2p", "p2c") if kind in module.pos_att_type]
    attention = attention._replace(scale=(attention.head_size * (1 + len(kinds))) ** -0.5)
    if not module.relative_attention:
        return attention._replace(disentangled=Disentangled(None, None, 0.0))
    prefix = "" if module.share_att_key else "pos_"
    keys, queries = (
        binding.projection(getattr(module, f"{prefix}{name}_proj")) if kind in kinds else None
        for kind, name in (("c2p", "key"), ("p2c", "query"))
    )
    parts = Disentangled(keys, queries, binding.dropout(module.pos_dropout))
    if not takes_packed_tokens(parts):
        raise _MustBeCalled("a module that its distances pass has a hook or an unknown class")
    return attention._replace(disentangled=parts)


def _feed_forward(layer: nn.Module, paths: schema.FeedForward, casts_hidden: bool) -> FeedForward:
    expand, up = binding.projection(find(layer, paths.expand)), find(layer, paths.up)
    up = None if up is None else binding.projection(up)
    is_stacked, activation = find(layer, paths.stacked) is not None, find(layer, paths.activation)
    if is_stacked and isinstance(expand, Dense):
        (expand, up), is_stacked = expand.split(2), False
    return FeedForward(
        expand,
        "silu" if activation is None else binding.activation(activation),
        binding.dropout(find(layer, paths.hidden_dropout), layer.training),
        binding.projection(find(layer, paths.contract)),
        up,
        find(layer, paths.chunk_size) or 0,
        casts_hidden,
        is_stacked,
    )
