"""Planning a call of a stack of layers: what is packed, pooled, zeroed and run in one go."""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fusedformer import backends
from fusedformer.layers.binding import is_tokenwise
from fusedformer.layers.chain import Chain
from fusedformer.layers.context import Pool
from fusedformer.layers.inspection import can_be_skipped, global_observer, is_observed, is_stock
from fusedformer.layers.memo import remembered
from fusedformer.layers.packing import Flags, Packing
from fusedformer.layers.provenance import foreign_code
from fusedformer.models.attention import call_obstacle, requests
from fusedformer.models.bound_layer import BoundLayer, Traits
from fusedformer.models.families import schema
from fusedformer.models.families.paths import find, first_present, why_unknown
from fusedformer.models.fused_module import Call, FusedModule
from fusedformer.models.layer import NO_PLAN, FusedLayer, Plan
from fusedformer.models.needed_tokens import NeededTokens, tokens_needed_from
from fusedformer.models.padding import input_of, real_tokens, token_mask, visible_tokens
from fusedformer.ops import tracing

# Where attention must be padded anyway, packing around it pays only below this share of the tokens.
_MOST_REAL = 7 / 8


class BoundStack(NamedTuple):
    layers: list[Any]
    takes_plan: bool
    decodes: bool
    # Why something could see what passes between the layers, if it could.
    obstacle: str | None
    first: BoundLayer | None = None
    # Each layer runs exactly once in a call.
    has_fixed_order: bool = False
    # All the layers, if none has to be called.
    whole: BoundLayer | None = None


def bind_stack(stack: Any, has_memory: bool) -> BoundStack:
    paths: schema.Stack = stack._description
    layers = paths.layers(stack) if callable(paths.layers) else list(find(stack, paths.layers))
    decodes = any(vars(x).get("is_causal") for layer in layers[:1] for x in layer.modules())
    found = BoundStack(layers, all(map(_takes_plan, layers)), decodes, stack.replaced_code())
    if torch.compiler.is_compiling():  # which would trace all that follows, to skip nothing
        return found._replace(obstacle="it is being compiled")
    call = {"encoder_hidden_states": True} if has_memory else {}
    bound: list[BoundLayer] = []
    for index, layer in enumerate(layers):
        one = layer.bound(call) if isinstance(layer, FusedLayer) else "not fused"
        if isinstance(one, str) or (bound and not _are_alike(one.traits, bound[0].traits)):
            return found._replace(obstacle=f"layer {index} is not fully fused")
        bound.append(one)
        if is_observed(layer) or not one.takes_packed_tokens:
            return found._replace(
                obstacle=f"layer {index} has a hook, a patch or an unknown module"
            )
    if obstacle := _obstacle_around(stack):
        return found._replace(obstacle=obstacle)
    if found.obstacle or not layers:
        return found._replace(obstacle=found.obstacle or "there are no layers")
    layerdrop = vars(stack).get("layerdrop", getattr(vars(stack).get("config"), "layerdrop", None))
    # It may draw a number before each layer even to drop none. The layers' dropout must draw in
    # turn with that, as it does when they are checkpointed.
    draws = stack.training and layerdrop is not None
    drops_layers = draws and layerdrop > 0
    # A layer knows that it is the first or the last only if it runs once.
    has_fixed_order = layers.count(layers[0]) == layers.count(layers[-1]) == 1 and not drops_layers
    found = found._replace(first=bound[0], has_fixed_order=has_fixed_order)
    is_looped_by_us = isinstance(paths, schema.Encoder)
    are_skippable = all(can_be_skipped(x) and not _is_checkpointed(x, stack) for x in layers)
    if (has_fixed_order or is_looped_by_us) and are_skippable and not draws:
        chain = Chain([one.chain.layers[0] for one in bound])
        return found._replace(has_fixed_order=True, whole=bound[0]._replace(chain=chain))
    return found


def _is_checkpointed(layer: nn.Module, stack: nn.Module) -> bool:
    """transformers is renaming its gradient checkpointing to activation checkpointing."""
    flags = (y for x in (layer, stack) if x.training for y in vars(x).items())
    return any(name.endswith("_checkpointing") and value for name, value in flags)


def _obstacle_around(stack: Any) -> str | None:
    """Why a module beside the layers, or one that calls them, could see what is skipped."""
    paths, source = stack._description, stack.family.module
    for path in paths.neighbours:
        if not is_tokenwise(find(stack, path)):
            return f"{path} has a hook or is unknown"
    if extra := first_present(stack, paths.unless):
        return f"it has {extra}"
    for name, module in stack.named_modules():
        is_between = name and not isinstance(module, (nn.ModuleList, FusedLayer))
        if is_between and any(isinstance(x, FusedLayer) for x in module.modules()):  # noqa: SIM102
            if not is_stock(module, source, [type(module).__name__]):
                return f"{name} has a hook or is unknown"
    return why_unknown(stack, paths.readers, source)


def _are_alike(one: Traits, other: Traits) -> bool:
    return one.config is other.config and one[1:] == other[1:]


def _takes_plan(layer: nn.Module) -> bool:
    if not isinstance(layer, FusedLayer) or foreign_code(layer) is None:
        return isinstance(layer, FusedLayer)
    # What a user has put in front of our forward may take no further keyword.
    parameters = inspect.signature(layer.forward, follow_wrapped=False).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def has_attention_kernel(device: torch.device) -> bool:
    """For packed sequences and windows, which torch's operator would need a mask for."""
    return backends.candidates("varlen_attention", device, torch.float16)[:1] != (backends.TORCH,)


def _pool_for(
    needed: NeededTokens, plan: Plan, real: Flags | None, has_no_mask: bool
) -> Pool | None:
    def is_real(position: int) -> bool:
        return has_no_mask or (real is not None and bool(real[:, position].all()))

    if needed is NeededTokens.FIRST or (needed is NeededTokens.FIRST_REAL and is_real(0)):
        return Pool.FIRST
    if needed is NeededTokens.LAST:
        return Pool.LAST
    if needed is not NeededTokens.LAST_REAL:
        return None
    is_packed = plan.packs_attention and plan.packing is not None and plan.packing.keys is None
    return Pool.LAST if is_packed or is_real(-1) else None


class FusedStack(FusedModule):
    """A stack that embeds its own input, and hands its layers a plan."""

    config: Any
    _description: schema.Stack
    skip_padding: bool | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced_code():
            return super().forward(*args, **kwargs)
        call = self._by_name(args, kwargs)
        stack = self.bound(call)
        return self._run(call, stack, self._plan(call, stack, self.obstacle(call, stack) is None))

    def bound(self, call: Call) -> BoundStack:
        return remembered(self, bind_stack, call.get("encoder_hidden_states") is not None)

    def obstacle(self, call: Call, stack: BoundStack) -> str | None:
        """Why something could see that work is skipped in this call, if it could."""
        if observer := global_observer():
            return f"{observer} is active"
        if requests(vars(self).get("config"), call, "hidden_states"):
            return "hidden states are returned"
        if stack.first is not None and call_obstacle(stack.first.traits, call):
            return "layer 0 is not fully fused"
        return stack.obstacle

    def _plan(self, call: Call, stack: BoundStack, is_unseen: bool) -> Plan:
        plan, active = NO_PLAN, tracing.active()
        if is_unseen and stack.has_fixed_order:
            plan = Plan(ends=(stack.layers[0], stack.layers[-1]), whole=stack.whole, calls=[])
        # Layers must know these also when a checkpoint is recomputed, outside the caller's mode.
        # GPT-2 does not even tell them that their attention weights are wanted.
        is_watched = self.training and active is not None and active.observer is not None
        if is_watched or call.get("output_attentions"):
            plan = Plan(
                runs_own_code=True, is_watched=is_watched and not torch.compiler.is_compiling()
            )

        needed = tokens_needed_from(self) if is_unseen and self.skip_padding is not False else None
        x, mask = self._input_and_mask(call)
        mask = mask if self._description.has_padding else None
        real, has_no_mask = None, call.get("attention_mask") is None
        if mask is not None and (self.skip_padding or needed is not None):
            real = real_tokens(mask, x.shape[0])
        elif has_no_mask and plan.ends and self._prefers_packing(x):
            real = np.ones(x.shape[:2], bool)
        if real is not None:
            keeps_last = self._keeps_last(stack) and needed in (None, NeededTokens.LAST)
            plan = self._with_packing(call, stack, plan, real, keeps_last, is_unseen)
        if plan.ends and needed is not None and (needed is not NeededTokens.LAST or x.shape[1] > 1):
            plan = plan._replace(pools=_pool_for(needed, plan, real, has_no_mask))
        if mask is not None and self.skip_padding and not self._ends_with_zeros(plan):
            plan = plan._replace(dropped=self._dropped(mask, x, stack))
        return plan

    def _with_packing(
        self,
        call: Call,
        stack: BoundStack,
        plan: Plan,
        real: Flags,
        keeps_last: bool,
        is_unseen: bool,
    ) -> Plan:
        if not self._can_pack(real):
            return plan
        device, adds_last = (
            self._input_and_mask(call)[0].device,
            keeps_last and not real[:, -1].all(),
        )
        if adds_last:
            real = real.copy()
            real[:, -1] = True
        packing = Packing(real, device, self._description.keeps_first)
        suits_bias = not self._has_bias(stack) or (is_unseen and packing.keeps_distances())
        if (
            has_attention_kernel(device)
            and suits_bias
            and not adds_last
            and self._can_pack_attention(call, stack, plan, packing)
        ):
            return plan._replace(packing=packing, packs_attention=True)
        return plan._replace(packing=packing) if real.mean() <= _MOST_REAL else plan

    def _can_pack(self, real: Flags) -> bool:
        """A sample with no real token may attend to its padding."""
        return bool(real.any(1).all())

    def _can_pack_attention(
        self, call: Call, stack: BoundStack, plan: Plan, packing: Packing
    ) -> bool:
        return not stack.decodes

    def _keeps_last(self, stack: BoundStack) -> bool:
        """A decoder's last position predicts the next token, and classifiers may pool it."""
        paths = self._description
        return paths.keeps_last or (stack.decodes and not paths.keeps_first)

    def _ends_with_zeros(self, plan: Plan) -> bool:
        """Whether what it returns has zeros for padding without being told to."""
        return False

    def _dropped(self, mask: Tensor, x: Tensor, stack: BoundStack) -> Tensor:
        kept = visible_tokens(mask).to(x.device).expand(x.shape[:2]).clone()
        if self._description.keeps_first or self._keeps_last(stack):
            kept[:, 0 if self._description.keeps_first else -1] = True
        return ~kept[..., None]

    def _input_and_mask(self, call: Call) -> tuple[Any, Tensor | None]:
        return input_of(call), token_mask(call)

    def _prefers_packing(self, x: Tensor) -> bool:
        """Even without padding."""
        return False

    def _has_bias(self, stack: BoundStack) -> bool:
        return any(
            "position_bias" in getattr(layer, "_positional", ()) for layer in stack.layers[:1]
        )

    def _run_own_loop(self, call: Call, stack: BoundStack, plan: Plan) -> Any:
        keywords = {"fusedformer_plan": plan} if stack.takes_plan and plan is not NO_PLAN else {}
        return super().forward(**call, **keywords)

    def _run(self, call: Call, stack: BoundStack, plan: Plan) -> Any:
        if plan.dropped is None or plan.pools:
            return self._run_own_loop(call, stack, plan)
        is_model = hasattr(self, "base_model_prefix")  # and so may return a tuple
        out = self._run_own_loop(call | {"return_dict": True} if is_model else call, stack, plan)
        # The embeddings and the last norm are the stack's own.
        out.last_hidden_state = out.last_hidden_state.masked_fill(plan.dropped, 0)
        if out.hidden_states is not None:
            out.hidden_states = tuple(
                None if x is None else x.masked_fill(plan.dropped, 0) for x in out.hidden_states
            )
        wants_tuple = call.get("return_dict", getattr(self.config, "return_dict", True)) is False
        return out.to_tuple() if wants_tuple and is_model else out
