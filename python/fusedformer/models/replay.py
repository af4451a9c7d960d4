"""What a graph of an encoder's layers depends on, and whether there can be one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer import backends
from fusedformer.models import graphs
from fusedformer.models.fused_module import Call
from fusedformer.models.layer import Sublayers
from fusedformer.nn.inspection import activation_name, has_kernel, is_plain

# Packed layers read none of these.
_UNREAD = ("hidden_states", "attention_mask", "position_ids")


def can_replay(x: Tensor) -> bool:
    """Autocast's copies of the weights would not outlive the call, and modes must see every op."""
    return (
        graphs.Recorder.serves(x.device)
        and not torch.is_grad_enabled()
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._len_torch_dispatch_stack()
        and torch.autograd.forward_ad._current_level < 0
    )


def options_of(call: Call) -> tuple[Any, ...] | None:
    """The call's other arguments and the process's settings, or None if one is not a constant."""
    others = [(name, value) for name, value in call.items() if name not in _UNREAD]
    if not all(value is None or isinstance(value, bool) for _, value in others):
        return None
    return *others, backends.forced, backends.uses_hopper, torch.backends.cuda.matmul.fp32_precision


def state_of(layers: Iterable[nn.Module], checked: dict[nn.Module, Sublayers]) -> list[Any] | None:
    """Everything that the layers' kernels are given, or None if a layer does more than call those.

    A graph reads weights by their addresses. New values there need no new graph, and no weight is
    kept alive: whatever moves or replaces one changes this list.
    """
    state: list[Any] = []
    for layer in layers:
        if layer.training or not is_plain(layer, type(layer)):
            return None
        found = checked[layer]
        for name, part in (*found.attention.items(), *found.feed_forward.items()):
            if not isinstance(part, nn.Module):
                state.append(part)
                continue
            own = part.__dict__
            if own["training"] or (name != "module" and not has_kernel(part)):
                return None
            if not own["_parameters"] and type(part) not in (nn.Linear, nn.LayerNorm):
                state.append(activation_name(part) if name == "activation" else None)
                continue
            if "weight" in own or "bias" in own:  # a view that some wrapper keeps up to date
                return None
            state.append(own.get("eps"))
            for weight in own["_parameters"].values():
                if weight is not None and type(weight) is not nn.Parameter:
                    return None
                state.append(
                    None
                    if weight is None
                    else (weight.data_ptr(), weight.dtype, weight.shape, weight.stride())
                )
    return state
