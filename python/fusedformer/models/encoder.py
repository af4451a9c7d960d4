"""Skipping padding in an encoder that is given hidden states, which can stay packed throughout."""

import dataclasses
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fusedformer.models.attention import is_decoder
from fusedformer.models.base_model import real_tokens_on_host
from fusedformer.models.family import Encoder
from fusedformer.models.fused_module import Call
from fusedformer.models.layer import Plan
from fusedformer.models.reading import Reading
from fusedformer.models.replay import Inspection, Replayer, can_replay
from fusedformer.models.stack import FusedStack, plan_for, pooled_layer
from fusedformer.nn.packing import Packing, can_pack, read_if

# Kept outside the modules, so that copying or pickling one never meets a graph.
REPLAYERS: WeakKeyDictionary["FusedEncoder", Replayer] = WeakKeyDictionary()


class FusedEncoder(FusedStack):
    _description: Encoder
    cuda_graphs = False

    def _keep_padding(self, call: Call) -> Any:
        is_dense = call.get("attention_mask") is None and self._replays(call["hidden_states"])
        return self._skip(call, None) if is_dense else self._run(call)

    def _replays(self, x: Tensor) -> bool:
        return self.cuda_graphs and can_replay(x)

    def _skip(self, call: Call, reading: Reading | None) -> Any:
        x, mask = call["hidden_states"], call.get("attention_mask")
        zeroes = bool(self.skip_padding) and mask is not None
        is_pooled = reading in (Reading.FIRST, Reading.FIRST_REAL)
        replays = self._replays(x)
        if not (is_pooled or mask is not None or replays) or not _is_token_mask(mask, x):
            return self._run(call)
        inspection = self._replayer().inspect(self, call) if replays else None
        checked, obstacle = (inspection.checked, None) if inspection else self.check_layers(call)
        real = _real_tokens(mask, x) if can_pack(x) and (obstacle is None or zeroes) else None
        packing = None if real is None else Packing(real, x.device, keep_first=True)
        has_bias = self._description.relative_bias is not None
        plan = plan_for(call)
        plan.packing = packing

        if real is not None and packing is not None and obstacle is None:
            plan.checked = checked
            if reading is Reading.FIRST or (is_pooled and real[:, 0].all()):
                plan.pooled_layer = pooled_layer(self._layers())
            if not has_bias or packing.keeps_distances():
                return self._run_packed(x, packing, plan, call, inspection)
            return self._run(call | self._keywords(plan))
        if not zeroes:
            return self._run(call)

        # Something sees the layers' outputs, so those keep their shape, with zeros for padding.
        dropped = ~_visible(call["attention_mask"]).any(1).any(1).expand(x.shape[:2])[..., None]
        dropped = dropped & (torch.arange(x.shape[1], device=x.device) > 0)[:, None]
        plan.dropped, plan.packs_attention = dropped, not (has_bias or self.decodes())
        out = self._run(call | self._keywords(plan) | {"hidden_states": x.masked_fill(dropped, 0)})
        return _with_states(out, out[0].masked_fill(dropped, 0))

    def _run_packed(
        self, x: Tensor, packing: Packing, plan: Plan, call: Call, inspection: Inspection | None
    ) -> Any:
        """Packs, runs the layers and unpacks. To the encoder's own code, each token is a sample."""
        plan.stays_packed = plan.packs_attention = True
        tokens = packing.pack(x).transpose(0, 1)
        last = None
        if inspection is not None:
            last = self._replayer().run(inspection, tokens, packing, plan, self._bias)
        if inspection is not None and last is not None:
            out = inspection.output
        else:
            plan.relative_bias = self._bias(packing.max_q)
            packed = {"hidden_states": tokens, "attention_mask": None, "fusedformer_plan": plan}
            last = (out := self._run(call | packed))[0]
            if inspection is not None:
                inspection.output = _with_states(out, None)
        if plan.pooled_layer is None:
            last = packing.unpack(last.transpose(0, 1))
        return _with_states(out, last)

    def _replayer(self) -> Replayer:
        return REPLAYERS.get(self) or REPLAYERS.setdefault(self, Replayer())

    def graph_count(self) -> int:
        return len(REPLAYERS[self].graphs) if self in REPLAYERS else 0

    def _bias(self, length: int) -> Tensor | None:
        relative_bias = self._description.relative_bias
        return None if relative_bias is None else relative_bias(self, length)

    def check_layers(self, call: Call) -> Any:
        checked, obstacle = super().check_layers(call)
        if obstacle is None and any(is_decoder(x.attention["module"]) for x in checked.values()):
            obstacle = "it is a decoder"
        return checked, obstacle


def _with_states(out: Any, last: Tensor | None) -> Any:
    """A copy of an encoder's output, with other final hidden states."""
    return (
        (last, *out[1:])
        if isinstance(out, tuple)
        else dataclasses.replace(out, last_hidden_state=last)
    )


def _is_token_mask(mask: Any, x: Tensor) -> bool:
    """Whether `mask` is none, or the usual (samples, heads, queries, keys) over x's own tokens."""
    if mask is None:
        return True
    return (
        isinstance(mask, Tensor)
        and mask.dim() == 4
        and (mask.shape[0] == 1 or mask.shape[0] == x.shape[0])
        and mask.shape[3] == x.shape[1]
        and (mask.dtype == torch.bool or mask.is_floating_point())
    )


def _visible(mask: Tensor) -> Tensor:
    # For eager attention, transformers marks padding with the lowest finite value.
    return mask if mask.dtype == torch.bool else ~(mask <= torch.finfo(mask.dtype).min)


def _real_tokens(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """(samples, length) on the host, or None if the mask does more than hide padding."""
    if mask is None:
        return torch.ones(x.shape[:2], dtype=torch.bool, device="cpu")
    if (real := real_tokens_on_host(mask)) is not None:
        return real
    if mask.requires_grad:
        return None
    first = mask[:, :1, :1]
    real = _visible(first)
    if mask.stride(2) == 0:
        mask = mask[:, :, :1]
    pure = (mask == first).all()
    if mask.dtype != torch.bool:
        # A finite mask over every key of a sample does not hide them: the kernel must add it.
        pure &= (real == (first == 0)).all() & real.any(-1).all()
    return read_if(real[:, 0, 0].expand(x.shape[:2]), pure)
