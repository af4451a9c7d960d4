"""A stack that is given hidden states, and whose loop over its layers we can run ourselves."""

import dataclasses
import sys
from typing import Any

from torch import Tensor

from fusedformer.layers.memo import remembered
from fusedformer.layers.packing import Flags, can_pack
from fusedformer.models.families import schema
from fusedformer.models.families.paths import find
from fusedformer.models.fused_module import Call
from fusedformer.models.graphs.buckets import MOST_TOKENS
from fusedformer.models.graphs.cache import Graphs
from fusedformer.models.graphs.replay import can_replay, replay
from fusedformer.models.layer import Plan, run_layers
from fusedformer.models.padding import score_mask
from fusedformer.models.stack import BoundStack, FusedStack
from fusedformer.reference.varlen_attention import score_bias


class FusedEncoder(FusedStack):
    _description: schema.Encoder
    cuda_graphs = False

    def obstacle(self, call: Call, stack: BoundStack) -> str | None:
        return super().obstacle(call, stack) or ("it is a decoder" if stack.decodes else None)

    def graphs(self) -> Graphs:
        """Any change to the encoder's modules drops them."""
        return remembered(self, _new_graphs)

    def _input_and_mask(self, call: Call) -> tuple[Any, Tensor | None]:
        return call["hidden_states"], score_mask(call)

    def _can_pack(self, real: Flags) -> bool:
        """Its mask shows how a sample with no real token is treated."""
        return True

    def _ends_with_zeros(self, plan: Plan) -> bool:
        return plan.ends is not None and plan.packing is not None

    def _prefers_packing(self, x: Tensor) -> bool:
        has_table = self._description.relative_bias is not None
        return can_pack(x) and (
            has_table or (self.cuda_graphs and can_replay(x) and x.shape[:2].numel() <= MOST_TOKENS)
        )

    def _run(self, call: Call, stack: BoundStack, plan: Plan) -> Any:
        x = call["hidden_states"]
        if plan.ends is not None:
            last = self._enter_loop(x, call.get("attention_mask"), stack, plan)
            if not call.get("return_dict", "return_dict" not in self._positional):
                return (last,)
            return self._output_class()(last_hidden_state=last)
        if plan.dropped is None:
            return self._run_own_loop(call, stack, plan)
        # Something sees the layers' outputs, so those keep their shape, with zeros for padding.
        zeroed = {"hidden_states": x.masked_fill(plan.dropped, 0)}
        out = self._run_own_loop(call | zeroed, stack, plan)
        last = out[0].masked_fill(plan.dropped, 0)
        if isinstance(out, tuple):
            return last, *out[1:]
        return dataclasses.replace(out, last_hidden_state=last)

    def run_unseen(self, x: Tensor, mask: Tensor | None, stack: BoundStack) -> Tensor:
        """The last hidden states, for a caller that has found no obstacle."""
        plan = self._plan({"hidden_states": x, "attention_mask": mask}, stack, True)
        return self._enter_loop(x, mask, stack, plan)

    def _enter_loop(self, x: Tensor, mask: Tensor | None, stack: BoundStack, plan: Plan) -> Tensor:
        entry = find(self, self._description.entry)
        return self._loop(x if entry is None else entry(x), mask, stack, plan)

    def _output_class(self) -> Any:
        return getattr(sys.modules[self.family.module], self._description.output_class)

    def _loop(self, x: Tensor, mask: Tensor | None, stack: BoundStack, plan: Plan) -> Tensor:
        packed = plan.packing if plan.packs_attention else None
        if self.cuda_graphs and plan.whole is not None and packed is not None and can_replay(x):
            out = replay(self.graphs(), plan.whole.chain, x, packed, plan.pools, self._table)
            if out is not None:
                return out
        bias = self._table(x.shape[1] if packed is None else packed.max_q)
        if bias is not None and packed is None:
            bias = score_bias(bias, x.shape[1], x.shape[1])[None]
        if plan.whole is not None:
            call = {"hidden_states": x, "attention_mask": mask, "position_bias": bias}
            return run_layers(plan.whole, call, plan)[0]
        given = (mask, bias) if bias is not None else () if mask is None else (mask,)
        for layer in stack.layers:
            out = layer(x, *given, fusedformer_plan=plan)
            x = out[0] if isinstance(out, tuple) else out
        return x

    def _table(self, length: int) -> Tensor | None:
        relative_bias = self._description.relative_bias
        return None if relative_bias is None else relative_bias(self, length)


def _new_graphs(encoder: FusedEncoder) -> Graphs:
    return Graphs()
