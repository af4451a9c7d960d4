"""Replaying an encoder's layers from a graph, where that gives what running them gives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer import backends
from fusedformer.models import graphs
from fusedformer.models.buckets import place
from fusedformer.models.fused_module import Call
from fusedformer.models.layer import Plan, Sublayers
from fusedformer.models.snapshot import Snapshot
from fusedformer.models.stack import FusedStack
from fusedformer.nn.inspection import global_observer, has_kernel, is_plain, output_collector
from fusedformer.nn.packing import Packing, can_pack
from fusedformer.ops import tracing

# Packed layers read none of these.
_UNREAD = ("hidden_states", "attention_mask", "position_ids")


def can_replay(x: Tensor) -> bool:
    """Autocast's copies of the weights would not outlive the call, and modes must see every op."""
    return (
        can_pack(x)
        and graphs.Recorder.serves(x.device)
        and not torch.is_grad_enabled()
        and not torch._C._is_any_autocast_enabled()
        and tracing.active() is None
    )


@dataclass
class Inspection:
    snapshot: Snapshot
    options: tuple[Any, ...]
    layers: list[nn.Module]
    checked: dict[nn.Module, Sublayers]
    # What the encoder's own loop wraps the hidden states in, once it has run. A graph leaves that
    # loop out, because some copy from the host in it.
    output: Any = None


class Replayer:
    """One encoder's graphs, and what was found in it when it last changed."""

    def __init__(self) -> None:
        self.graphs = graphs.Graphs()
        self._last: Inspection | None = None

    def inspect(self, encoder: FusedStack, call: Call) -> Inspection | None:
        """None if this call cannot be replayed."""
        others = [(name, value) for name, value in call.items() if name not in _UNREAD]
        if global_observer() or not all(x is None or type(x) is bool for _, x in others):
            return None
        settings = backends.forced, backends.uses_hopper, torch.backends.cuda.matmul.fp32_precision
        options = *others, *settings, *(output_collector().get() or ())
        last = self._last
        if last is not None and not last.snapshot.holds():
            last = self._last = None
            self.graphs.note(None)
        if last is not None and last.options == options:
            return last
        checked, obstacle = encoder.check_layers(call)
        if obstacle is not None or not _only_runs_kernels(encoder, checked):
            return None  # and keeps nothing: a hook may refer to the model, which must stay mortal
        snapshot = Snapshot(encoder) if last is None else last.snapshot
        last = self._last = Inspection(snapshot, options, encoder._layers(), checked)
        return last

    def run(
        self,
        inspection: Inspection,
        tokens: Tensor,
        packing: Packing,
        plan: Plan,
        relative_bias: Callable[[int], Tensor | None],
    ) -> Tensor | None:
        """The last layer's output for packed `tokens`, or None if this call has no graph."""
        # A graph reads weights by their addresses, so new values there need no new graph.
        state = inspection.snapshot, inspection.snapshot.places()
        if inspection.output is None:
            self.graphs.note(state)
            return None
        if (lengths := packing.lengths()) is None or (placement := place(lengths)) is None:
            return None
        bucket, offsets, first = placement
        is_pooled, bias = plan.pooled_layer is not None, relative_bias(bucket.longest)
        rows = slice(first, first + len(lengths)) if is_pooled else slice(len(tokens))
        inputs = [tokens, torch.tensor(offsets, dtype=torch.int32, device="cpu")]

        def run_layers(x: Tensor, cu_seq: Tensor, bias: Tensor | None = None) -> Tensor:
            own = replace(
                plan, packing=packing.with_offsets(cu_seq, bucket.longest), relative_bias=bias
            )
            for layer in inspection.layers:
                out = layer(x, fusedformer_plan=own)
                x = out[0] if isinstance(out, tuple) else out
            return x

        return self.graphs.run(
            state,
            (bucket, is_pooled, inspection.options, tokens.dtype, tokens.device, tokens.shape[-1]),
            inputs if bias is None else [*inputs, bias],
            bucket.tokens,
            run_layers,
            lambda out: out[rows].clone(),
        )


def _only_runs_kernels(encoder: nn.Module, checked: dict[nn.Module, Sublayers]) -> bool:
    """A replay runs no Python: no adapter, no hook that gathers weights, and no dropout."""
    return (
        all(is_plain(module, type(module)) for module in (encoder, *checked))
        and all(has_kernel(part) for found in checked.values() for part in found.modules())
        and not any(module.training or "weight" in vars(module) for module in encoder.modules())
        and all(type(weight) is nn.Parameter for weight in encoder.parameters())
    )
