"""The fused forward of a Hugging Face layer, for every family."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.layers.context import Context
from fusedformer.layers.description import Layer
from fusedformer.layers.executor import execute
from fusedformer.layers.inspection import global_observer
from fusedformer.layers.memo import remembered
from fusedformer.layers.packing import Packing
from fusedformer.layers.steps import STEPS
from fusedformer.models import bound_layer
from fusedformer.models.attention import call_obstacle, context_of, position_bias
from fusedformer.models.bound_layer import BoundLayer
from fusedformer.models.families import schema
from fusedformer.models.families.paths import why_unknown
from fusedformer.models.fused_module import Call, FusedModule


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
    # The last layer computes only each sample's first token.
    pools: bool = False
    # If no layer has to be called either, all of them. The first then runs these.
    whole: BoundLayer | None = None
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
        if plan.whole is not None and not is_first:
            x = args[0] if args else kwargs["hidden_states"]
            return x if others is None else (x, *[None] * len(others))
        if plan.runs_own_code or (
            plan.ends is None and (global_observer() or self.replaced_code())
        ):
            return self._run_own_code(plan, args, kwargs)
        call = self._by_name(args, kwargs)
        bound = plan.whole or self.bound(call)
        if isinstance(bound, str) or (plan.ends is None and call_obstacle(bound.traits, call)):
            return self._run_own_code(plan, args, kwargs)
        x, bias = run_layers(bound, call, plan, is_first, is_last or plan.whole is not None)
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
    bound: BoundLayer, call: Call, plan: Plan, is_first: bool = True, is_last: bool = True
) -> tuple[Tensor, Tensor | None]:
    """The hidden states, and the relative bias for the layers that follow."""
    x = call["hidden_states"]
    packing = plan.packing if bound.takes_packed_tokens else None
    is_varlen, pools = packing is not None and plan.packs_attention, is_last and plan.pools
    length = x.shape[-2] if packing is None else packing.length
    bias = position_bias(bound, call, length, packing if is_varlen else None)
    context = context_of(bound.traits, call, bias, length, packing, is_varlen)
    x = bound.chain.run(packing.pack(x) if packing is not None and is_first else x, context, pools)
    if packing is not None and is_last:
        x = x.transpose(0, 1) if pools else packing.unpack(x)
    elif packing is None and plan.dropped is not None and not pools:
        x = x.masked_fill(plan.dropped, 0)
    return x, bias
