"""DeBERTa's encoder, and the model around it."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.inspection import is_observed
from fusedformer.layers.packing import Flags, Packing
from fusedformer.models.encoder import FusedEncoder
from fusedformer.models.fused_module import Call, FusedModule
from fusedformer.models.layer import Plan, run_layers
from fusedformer.models.padding import input_of, token_mask
from fusedformer.models.stack import BoundStack

# The mask of the encoder's one call whose list of hidden states is read only at its end.
_reads_last: ContextVar[Tensor | None] = ContextVar("reads last", default=None)


class FusedDisentangledModel(FusedModule):
    config: Any
    encoder: Any
    z_steps: int

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.replaced_code() or is_observed(self.encoder):
            return super().forward(*args, **kwargs)
        call = self._by_name(args, kwargs)
        x, mask = input_of(call), call.get("attention_mask")
        wanted = call.get("output_hidden_states")
        if (
            x is None
            or self.z_steps > 1
            or (self.config.output_hidden_states if wanted is None else wanted)
        ):
            return super().forward(*args, **kwargs)
        mask = torch.ones(x.shape[:2], device=x.device) if mask is None else mask.view_as(mask)
        token = _reads_last.set(mask)
        try:
            return super().forward(**call | {"attention_mask": mask})
        finally:
            _reads_last.reset(token)


class FusedDisentangledEncoder(FusedEncoder):
    get_attention_mask: Any
    get_rel_embedding: Any
    get_rel_pos: Any

    def obstacle(self, call: Call, stack: BoundStack) -> str | None:
        if call and not torch.compiler.is_compiling():
            wanted = call.get("output_hidden_states", True) and not _is_read_at_its_end(call)
            call = call | {"output_hidden_states": bool(wanted)}
        return super().obstacle(call, stack)

    def _input_and_mask(self, call: Call) -> tuple[Any, Tensor | None]:
        return call["hidden_states"], token_mask(call)

    def _can_pack(self, real: Flags) -> bool:
        """A first position that is padding attends to all the others."""
        return bool(real[:, 0].all())

    def _can_pack_attention(
        self, call: Call, stack: BoundStack, plan: Plan, packing: Packing
    ) -> bool:
        return False

    def _run(self, call: Call, stack: BoundStack, plan: Plan) -> Any:
        if plan.ends is None:  # its own loop takes no keyword for the layers
            out = self.original.forward(self, **call | {"return_dict": True})
            if plan.dropped is not None:
                out.last_hidden_state = out.last_hidden_state.masked_fill(plan.dropped, 0)
            if plan.dropped is not None and out.hidden_states is not None:
                out.hidden_states = tuple(x.masked_fill(plan.dropped, 0) for x in out.hidden_states)
        else:
            last = self._last_states(call, stack, plan)
            states = (last,) if _is_read_at_its_end(call) else None
            out = self._output_class()(last_hidden_state=last, hidden_states=states)
        return out if call.get("return_dict", True) else out.to_tuple()

    def _last_states(self, call: Call, stack: BoundStack, plan: Plan) -> Tensor:
        x, mask = call["hidden_states"], self.get_attention_mask(call["attention_mask"])
        positions = {
            "relative_pos": self.get_rel_pos(x, None, call.get("relative_pos")),
            "rel_embeddings": self.get_rel_embedding(),
        }
        if plan.whole is not None:
            return run_layers(
                plan.whole, {"hidden_states": x, "attention_mask": mask, **positions}, plan
            )[0]
        for layer in stack.layers:
            x = layer(x, mask, **positions, fusedformer_plan=plan)[0]
        return x


def _is_read_at_its_end(call: Call) -> bool:
    return call.get("attention_mask") is _reads_last.get()
