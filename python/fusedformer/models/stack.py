"""Skipping padding around a Hugging Face model's own loop over its layers."""

import inspect
from typing import Any

import torch
from torch import nn

from fusedformer.models.attention import is_decoder
from fusedformer.models.base_model import input_of, token_mask
from fusedformer.models.fused_module import Call, FusedModule
from fusedformer.models.layer import FusedLayer, Plan, Sublayers, requests
from fusedformer.models.reading import Reading, reading_of
from fusedformer.nn.inspection import is_observed, is_tokenwise
from fusedformer.nn.packing import Packing, can_pack, read_if
from fusedformer.nn.provenance import foreign_code
from fusedformer.ops import tracing


class FusedStack(FusedModule):
    """A stack that embeds its own input, so that its layers pack and unpack the tokens."""

    config: Any
    skip_padding: bool | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced_code():
            return super().forward(*args, **kwargs)
        reading = None if self.skip_padding is False else reading_of(self)
        call = self._by_name(args, kwargs)
        # Layers must know these also when a checkpoint is recomputed, outside the caller's mode.
        # GPT-2 does not even tell them that their attention weights are wanted.
        if (is_watched := _is_watched_in_training(self)) or call.get("output_attentions"):
            call |= self._keywords(Plan(runs_own_code=True, is_watched=is_watched))
        if reading is None and not self.skip_padding:
            return self._keep_padding(call)
        return self._skip(call, reading)

    def _run(self, call: Call) -> Any:
        return super().forward(**call)

    def _keep_padding(self, call: Call) -> Any:
        return self._run(call)

    def _skip(self, call: Call, reading: Reading | None) -> Any:
        mask, layers = token_mask(call), self._layers()
        if not layers or (mask is None and reading is not Reading.FIRST):
            return self._run(call)
        checked, obstacle = self.check_layers(call)
        plan = plan_for(call)
        if obstacle is None:
            plan.checked = checked
            plan.pooled_layer = pooled_layer(layers) if reading is Reading.FIRST else None
        elif not self.skip_padding:
            return self._run(call)
        if mask is None:
            return self._run(call | self._keywords(plan))

        device = input_of(call).device  # the mask may have been left on the host
        kept, decodes = mask != 0, self.decodes()
        # A sample with no real token may attend to its padding.
        can_skip = kept.any(1).all()
        if decodes:
            kept[:, -1] = True  # it predicts the next token, and classifiers may pool it
        if can_pack(mask) and (real := read_if(kept, can_skip)) is not None:
            plan.packing = Packing(real, device)
            has_bias = any("bias_table" in found.attention for found in checked.values())
            plan.packs_attention = (
                obstacle is None
                and not decodes
                and (not has_bias or plan.packing.keeps_distances())
            )
        if not self.skip_padding:
            return self._run(call | self._keywords(plan))

        plan.dropped = dropped = ~kept[..., None].to(device)
        out = self._run(call | self._keywords(plan) | {"return_dict": True})
        # The embeddings and the last norm are the stack's own.
        out.last_hidden_state = out.last_hidden_state.masked_fill(dropped, 0)
        if out.hidden_states is not None:
            out.hidden_states = tuple(
                None if x is None else x.masked_fill(dropped, 0) for x in out.hidden_states
            )
        wants_tuple = call.get("return_dict", getattr(self.config, "return_dict", True)) is False
        return out.to_tuple() if wants_tuple else out

    def check_layers(self, call: Call) -> tuple[dict[nn.Module, Sublayers], str | None]:
        """Each layer's parts, and why something could see that padding is skipped, if it could."""
        checked: dict[nn.Module, Sublayers] = {}
        if replaced := self.replaced_code():
            return checked, replaced
        if requests(vars(self).get("config"), call, "hidden_states"):
            return checked, "hidden states are returned"
        parts = self._description.layout.find(self)
        for index, layer in enumerate(parts.pop("layers")):
            found = layer.sublayers(call) if isinstance(layer, FusedLayer) else None
            if found is None or found.obstacle is not None:
                return checked, f"layer {index} is not fully fused"
            if is_observed(layer) or not found.take_packed_tokens():
                return checked, f"layer {index} has a hook, a patch or an unknown module"
            checked[layer] = found
        for name, part in parts.items():
            if not is_tokenwise(part):
                return checked, f"{self._description.layout.paths[name]} has a hook or is unknown"
        return checked, None if checked else "there are no layers"

    def decodes(self) -> bool:
        return any(is_decoder(module) for layer in self._layers()[:1] for module in layer.modules())

    def _keywords(self, plan: Plan) -> dict[str, Any]:
        """Only fused layers know the keyword."""
        is_known = plan.checked or all(map(_takes_plan, self._layers()))
        return {"fusedformer_plan": plan} if is_known else {}

    def _layers(self) -> list[Any]:
        return list(self._description.layout.find(self)["layers"])


def plan_for(call: Call) -> Plan:
    return call.get("fusedformer_plan") or Plan()


def _takes_plan(layer: nn.Module) -> bool:
    if not isinstance(layer, FusedLayer) or foreign_code(layer) is None:
        return isinstance(layer, FusedLayer)
    # What a user has put in front of our forward may take no further keyword.
    parameters = inspect.signature(layer.forward, follow_wrapped=False).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _is_watched_in_training(stack: nn.Module) -> bool:
    active = tracing.active() if stack.training else None
    return not (active is None or active.observer is None or torch.compiler.is_compiling())


def pooled_layer(layers: list[Any]) -> Any:
    """The last layer, unless it also runs earlier."""
    return layers[-1] if layers.count(layers[-1]) == 1 else None
