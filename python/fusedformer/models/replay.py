"""Whether an encoder's layers can be replayed from a graph, and what that graph depends on."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer import backends
from fusedformer.models import graphs
from fusedformer.models.fused_module import Call
from fusedformer.models.layer import Sublayers
from fusedformer.models.snapshot import Snapshot
from fusedformer.models.stack import FusedStack
from fusedformer.nn.inspection import has_global_hooks, has_kernel, is_plain, output_collector
from fusedformer.nn.packing import can_pack

# Packed layers read none of these.
_UNREAD = ("hidden_states", "attention_mask", "position_ids")


def can_replay(x: Tensor) -> bool:
    """Autocast's copies of the weights would not outlive the call, and modes must see every op."""
    return (
        can_pack(x)
        and graphs.Recorder.serves(x.device)
        and not torch.is_grad_enabled()
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._len_torch_dispatch_stack()
        and torch.autograd.forward_ad._current_level < 0
    )


class Inspection(NamedTuple):
    snapshot: Snapshot
    options: tuple[Any, ...]
    checked: dict[nn.Module, Sublayers] | None  # None if there can be no graph


class Replayer:
    """One encoder's graphs, and what was found in it when it last changed."""

    def __init__(self) -> None:
        self.graphs = graphs.Graphs()
        self._last: Inspection | None = None

    def inspect(self, encoder: FusedStack, call: Call) -> Inspection | None:
        """None if this call cannot be replayed."""
        others = [(name, value) for name, value in call.items() if name not in _UNREAD]
        if has_global_hooks() or not all(x is None or type(x) is bool for _, x in others):
            return None
        settings = backends.forced, backends.uses_hopper, torch.backends.cuda.matmul.fp32_precision
        options = *others, *settings, *(output_collector().get() or ())
        last = self._last
        snapshot = last.snapshot if last and last.snapshot.holds() else Snapshot(encoder)
        if last is None or last.snapshot is not snapshot or last.options != options:
            checked, obstacle = encoder.check_layers(call)
            is_fixed = obstacle is None and _only_runs_kernels(encoder, checked)
            last = self._last = Inspection(snapshot, options, checked if is_fixed else None)
        return None if last.checked is None else last


def _only_runs_kernels(encoder: nn.Module, checked: dict[nn.Module, Sublayers]) -> bool:
    """A replay runs no Python: no adapter, no hook that gathers weights, and no dropout."""
    return (
        all(is_plain(layer, type(layer)) for layer in checked)
        and all(has_kernel(part) for found in checked.values() for part in found.modules())
        and not any(module.training or "weight" in vars(module) for module in encoder.modules())
        and all(type(weight) is nn.Parameter for weight in encoder.parameters())
    )
