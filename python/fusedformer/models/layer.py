"""The fused forward of a Hugging Face layer, for every family."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.layers.context import Context, Mask, Pool
from fusedformer.layers.description import Layer
from fusedformer.layers.executor import execute
from fusedformer.layers.inspection import global_observer
from fusedformer.layers.memo import remembered
from fusedformer.layers.packing import Packing
from fusedformer.layers.steps import STEPS
from fusedformer.models import bound_layer
from fusedformer.models.attention import (
    call_obstacle,
    context_of,
    mask_of,
    position_bias,
    with_angles,
)
from fusedformer.models.bound_layer import BoundLayer
from fusedformer.models.families import schema
from fusedformer.models.families.paths import why_unknown
from fusedformer.models.fused_module import Call, FusedModule
from fusedformer.reference.window import NO_WINDOW


class Plan(NamedTuple):
    """What a stack wants of its layers in one call."""

    packing: Packing | None = None
    # Attention runs on packed tokens too, and no mask is read.
    packs_attention: bool = False
    # Where layers return zeros.
    dropped: Tensor | None = None
    # If nothing sees what passes between the layers, the first and the last. Tokens are then packed
    # and unpacked once, and not by each layer.
    ends: tuple[nn.Module, nn.Module] | None = None
    # The last layer computes only this token of each sample.
    pools: Pool | None = None
    # If no layer has to be called either, all of them. Each then only notes its arguments in
    # `calls`, and the last one runs them all.
    whole: BoundLayer | None = None
    calls: list[tuple[Any, Any]] | None = None
    # If the stack builds no mask, what it stands for. A layer is given an empty one, whose length
    # is the index here.
    masks: tuple[Mask, Mask] | None = None
    runs_own_code: bool = False
    # A mode saw the call, so every part of the layer ran its own code too.
    is_watched: bool = False


NO_PLAN = Plan()


class FusedLayer(FusedModule):
    _description: schema.Layer
    _methods = ("forward", "feed_forward_chunk")

    def forward(self, *args: Any, fusedformer_plan: Plan = NO_PLAN, **kwargs: Any) -> Any:
        plan, others = fusedformer_plan, self._description.also_returns
        is_first, is_last = (self is end for end in plan.ends or (self, self))
        if plan.whole is not None and plan.calls is not None:
            plan.calls.append((args, kwargs))
            if len(plan.calls) < len(plan.whole.chain.layers):
                x = args[0] if args else kwargs["hidden_states"]
                return x if others is None else (x, *[None] * len(others))
            is_first = is_last = True
        if plan.runs_own_code or (
            plan.ends is None and (global_observer() or self.replaced_code())
        ):
            return self._run_own_code(plan, args, kwargs)
        call = self._by_name(args, kwargs)
        bound = plan.whole or self.bound(call)
        if isinstance(bound, str) or (plan.ends is None and call_obstacle(bound.traits, call)):
            return self._run_own_code(plan, args, kwargs)
        calls = [call]
        if plan.calls and bound.traits.is_rotary:  # whose masks and angles differ between layers
            calls = [
                self._by_name(*given) if len(given[0]) > 1 else given[1] for given in plan.calls
            ]
        x, bias = run_layers(bound, call, plan, is_first, is_last, calls)
        passed_on = call | {"position_bias": bias}
        return x if others is None else (x, *(passed_on.get(name) for name in others))

    def bound(self, call: Call) -> BoundLayer | str:
        """Or why it has to run its own code."""
        return remembered(self, bound_layer.bind, call.get("encoder_hidden_states") is not None)

    def _run_own_code(self, plan: Plan, args: tuple[Any, ...], kwargs: Call) -> Any:
        if plan.is_watched:
            with torch.overrides.BaseTorchFunctionMode():
                out = super().forward(*args, **kwargs)
        else:
            out = super().forward(*args, **kwargs)
        if plan.dropped is None:
            return out
        if isinstance(out, tuple):
            return out[0].masked_fill(plan.dropped, 0), *out[1:]
        return out.masked_fill(plan.dropped, 0)

    def feed_forward_chunk(self, x: Tensor) -> Tensor:
        """BERT's own forward calls this, so a layer that is left to it is still half fused."""
        layer = None if global_observer() else remembered(self, _feed_forward_alone)
        if layer is None:
            return super().feed_forward_chunk(x)  # type: ignore[misc]
        return execute(layer, x, Context(), STEPS)


def _feed_forward_alone(layer: Any) -> Layer | None:
    paths = layer._description.feed_forward
    if layer.replaced_code(("feed_forward_chunk",)) or why_unknown(
        layer, paths.bypassed, layer.family.module
    ):
        return None
    sublayer: Any = bound_layer.sublayer(layer, paths)
    return Layer((sublayer._replace(body=sublayer.body._replace(chunk_size=0)),))


def run_layers(
    bound: BoundLayer,
    call: Call,
    plan: Plan,
    is_first: bool = True,
    is_last: bool = True,
    calls: Sequence[Call] = (),
) -> tuple[Tensor, Tensor | None]:
    """The hidden states, and the relative bias for the layers that follow. `calls` are the
    arguments of each layer, where they differ."""
    x, traits = call["hidden_states"], bound.traits
    packing = plan.packing if bound.takes_packed_tokens else None
    is_varlen = packing is not None and plan.packs_attention
    length = x.shape[-2] if packing is None else packing.length
    bias = position_bias(bound, call, length, packing if is_varlen else None)

    def mask_for(given: Call) -> Mask:
        if plan.masks is None:
            mask = mask_of(traits, given | {"hidden_states": x}, bias, length, is_varlen)
        else:
            mask = plan.masks[len(given["attention_mask"])]
        return with_angles(mask, given, packing) if traits.is_rotary else mask

    masks = _each_once(mask_for, calls) if len(calls) > 1 else []
    last = masks[-1] if masks else mask_for(call)
    pools = plan.pools if is_last else None
    if pools is Pool.FIRST and last.window != NO_WINDOW:
        pools = None
    context = context_of(traits, call, last, packing, is_varlen)
    tokens = packing.pack(x) if packing is not None and is_first else x
    x = bound.chain.run(tokens, context, pools, masks)
    if packing is not None and is_last:
        x = x.transpose(0, 1) if pools else packing.unpack(x)
    elif packing is None and plan.dropped is not None and not pools:
        x = x.masked_fill(plan.dropped, 0)
    # Wherever a head looks for a sample's last token, it finds it.
    return x.expand(-1, length, -1) if pools is Pool.LAST else x, bias


def _each_once(mask_for: Callable[[Call], Mask], calls: Sequence[Call]) -> list[Mask]:
    keys = [(id(call.get("attention_mask")), id(call["position_embeddings"])) for call in calls]
    masks = {key: mask_for(call) for key, call in dict(zip(keys, calls, strict=True)).items()}
    return [masks[key] for key in keys]
