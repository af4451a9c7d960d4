"""One more token for each sample, from its id to its logits in one call of the loop.

Weights evict everything else from a CPU's caches, so the Python around a step runs at a third of
its speed. This leaves out the models' wrappers, their masks and the call of each layer.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.layers import binding
from fusedformer.layers.chain import Chain
from fusedformer.layers.context import Mask
from fusedformer.layers.description import Dense, Head, Opaque
from fusedformer.layers.inspection import can_be_skipped
from fusedformer.layers.memo import remembered
from fusedformer.models.attention import context_of, mask_of, position_bias
from fusedformer.models.cache import TransformersCache
from fusedformer.models.families import schema
from fusedformer.models.families.paths import find, why_unknown
from fusedformer.models.fused_module import Call
from fusedformer.models.stack import BoundStack, FusedStack, bind_stack
from fusedformer.ops import tracing

# Any other argument must be None, or change nothing.
_TOKENS = ("input_ids", "position_ids", "attention_mask")
_READ = {
    *_TOKENS,
    *(f"decoder_{name}" for name in _TOKENS),
    "cache",
    "past_key_values",
    "encoder_outputs",
    "input_features",
}
_IDLE: dict[str, tuple[Any, ...]] = {
    "logits_to_keep": (0, 1),
    "output_attentions": (False,),
    "output_hidden_states": (False,),
    "return_dict": (True,),
    "use_cache": (True,),
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


class _Decoder(NamedTuple):
    stack: BoundStack
    chain: Chain
    layer_types: list[str]
    # How many keys a sliding layer sees.
    window: int | None


class _Step(NamedTuple):
    ids: Tensor
    positions: Tensor
    cached: int
    mask: Tensor | None
    # What the decoder's layers would be given, but for their hidden states and masks.
    call: Call


def decode(model: Any, call: Call) -> Any:
    """What `model.forward(**call)` returns, or None unless that is a plain step of decoding."""
    paths: schema.Generator = model._description
    if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled() or tracing.active():
        return None
    cache_name = "cache" if "cache" in model._positional else "past_key_values"
    step = _read(model, call, cache_name)
    decoder = None if step is None else _decoder_of(model, step.call)
    if step is None or decoder is None:
        return None

    stack, whole = find(model, paths.decoder), decoder.stack.whole
    assert whole is not None
    x = step.call["hidden_states"] = paths.embed(stack, step.ids, step.positions, step.cached)
    bias = position_bias(whole, step.call, 1, None)
    layer_types = decoder.layer_types[: len(decoder.chain.layers)]
    by_type = {kind: _mask_for(kind, decoder, step, bias) for kind in dict.fromkeys(layer_types)}
    if paths.angles is not None:
        for kind, mask in by_type.items():
            by_type[kind] = mask._replace(angles=paths.angles(stack, x, step.positions, kind))
    masks = [by_type[kind] for kind in layer_types[: None if len(by_type) > 1 else 1]]
    context = context_of(whole.traits, step.call, masks[0], None, False)
    logits = decoder.chain.run(x, context, None, masks if len(masks) > 1 else ())

    fields = {"logits": paths.finish(model, logits), cache_name: step.call["cache"]}
    if paths.has_encoder:
        for name in ("last_hidden_state", "hidden_states", "attentions"):
            fields[f"encoder_{name}"] = getattr(call["encoder_outputs"], name)
    return getattr(sys.modules[model.family.module], paths.output_class)(**fields)


def _read(model: Any, call: Call, cache_name: str) -> _Step | None:
    paths: schema.Generator = model._description
    prefix, cache = "decoder_" * paths.has_encoder, call.get(cache_name)
    ids, positions, mask = (call.get(prefix + name) for name in _TOKENS)
    if type(ids) is not Tensor or ids.shape[1:] != (1,) or not _is_usual(model, call):
        return None
    own = TransformersCache(cache).own
    if type(own).__name__ != "DynamicCache" or not (cached := own.get_seq_length()):
        return None
    if positions is None:
        positions = torch.full((1, 1), cached, device=ids.device)
    if not (_has_shape(positions, (1, 1), ids.shape) and _has_shape(mask, (len(ids), cached + 1))):
        return None
    inner: Call = {"cache": cache}
    if paths.has_encoder:
        source, source_mask = (
            call.get("encoder_outputs"),
            call.get("attention_mask") if paths.source else None,
        )
        if type(source).__name__ != "BaseModelOutput" and not hasattr(source, "cross_attentions"):
            return None
        memory = inner["encoder_hidden_states"] = source.last_hidden_state  # type: ignore[union-attr]
        if not _has_shape(source_mask, memory.shape[:2]):
            return None
        inner["encoder_attention_mask"] = _as_bias(source_mask, ids)
    return _Step(ids, positions, cached, mask, inner)


def _is_usual(model: Any, call: Call) -> bool:
    for name, value in call.items():
        is_read = name in _READ and name in model._positional
        is_idle = type(value) in (bool, int) and value in _IDLE.get(name, ())
        if not (is_read or is_idle or value is None):
            return False
    return all(
        call.get(name) or getattr(model.config, name) for name in ("return_dict", "use_cache")
    )


def _has_shape(x: Any, *shapes: tuple[int, ...]) -> bool:
    return x is None or (type(x) is Tensor and x.shape in shapes)


def _as_bias(mask: Tensor | None, like: Tensor) -> Tensor | None:
    return None if mask is None else mask.to(like.device, torch.bool)[:, None, None]


def _decoder_of(model: Any, call: Call) -> _Decoder | None:
    """None if anything could tell that the modules between are not called."""
    paths: schema.Generator = model._description
    stack, head = find(model, paths.decoder), binding.projection(find(model, paths.head))
    if (
        not (isinstance(stack, FusedStack) and isinstance(head, Dense) and can_be_skipped(stack))
        or model.replaced_code()
        or why_unknown(model, paths.between, model.family.module)
    ):
        return None
    # The memo watches the stack's modules, and the head is not one of those.
    head_types = tuple(map(type, head.module._parameters.values()))
    decoder = remembered(stack, _bind, find(model, paths.norm), head, head_types, paths.has_encoder)
    return None if decoder is None or stack.obstacle(call, decoder.stack) else decoder


def _bind(stack: Any, last_norm: Any, head: Dense, _: Any, has_memory: bool) -> _Decoder | None:
    bound, norm = bind_stack(stack, has_memory), binding.optional_norm(last_norm)
    if (
        bound.whole is None
        or not (bound.decodes and bound.whole.traits.omits_causal_mask)
        or isinstance(norm, Opaque)
        or any(module.training for module in stack.modules())
    ):
        return None
    paths, layers = stack._description, bound.whole.chain.layers
    window = paths.window(stack.config) if isinstance(paths, schema.RotaryStack) else None
    layer_types = [_FULL if window is None else _SLIDING] * len(layers)
    if getattr(paths, "has_layer_types", False):
        # The list itself, whose items the memo does not watch.
        layer_types = stack.config.layer_types
    return _Decoder(bound, Chain(layers, Head(norm, head)), layer_types, window and window[0] + 1)


def _mask_for(layer_type: str, decoder: _Decoder, step: _Step, bias: Tensor | None) -> Mask:
    assert decoder.stack.whole is not None
    index = decoder.layer_types.index(layer_type)
    keys, first = TransformersCache(step.call["cache"]).own.get_mask_sizes(1, index)
    shown = _as_bias(None if step.mask is None else step.mask[:, first : first + keys], step.ids)
    mask = mask_of(
        decoder.stack.whole.traits, step.call | {"attention_mask": shown}, bias, 1, False
    )
    # A cache that was made without the model's config keeps more than the window.
    if layer_type == _SLIDING and decoder.window is not None and keys > decoder.window:
        return mask._replace(window=(decoder.window - 1, -1))
    return mask
