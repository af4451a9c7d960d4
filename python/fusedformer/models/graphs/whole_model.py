"""Replaying all of a base model from a graph: its embeddings, its layers and its pooler.

Around the layers of a short query, the host takes longer than the card does for all of it. The
model's own code knows nothing of buckets, so these graphs are for one shape each, without padding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fusedformer.layers.inspection import can_be_skipped, global_observer, has_own_tensors
from fusedformer.layers.memo import remembered
from fusedformer.models.encoder import FusedEncoder
from fusedformer.models.fused_module import Call
from fusedformer.models.graphs.buckets import MOST_TOKENS
from fusedformer.models.graphs.cache import Graphs
from fusedformer.models.graphs.replay import can_replay, hash_of_places, in_whole_model, settings
from fusedformer.models.needed_tokens import tokens_needed_from


class _Replayable(NamedTuple):
    graphs: Graphs
    tables: list[dict[str, Any]]  # of parameters and buffers


def _replayable(model: nn.Module, encoder: nn.Module) -> _Replayable | None:
    """Any change to the model's modules drops its graphs."""
    return remembered(model, _bind, encoder)


def graphs_recorded(model: nn.Module, encoder: nn.Module) -> int:
    found = _replayable(model, encoder)
    return 0 if found is None else len(found.graphs)


def _bind(model: Any, encoder: Any) -> _Replayable | None:
    # A relative bias is worked out on the host.
    if not isinstance(encoder, FusedEncoder) or encoder._description.relative_bias is not None:
        return None
    if "is_causal" in vars(model.config):
        return None
    stack, parts = encoder.bound({}), list(model.modules())[1:]
    if stack.whole is None or stack.whole.chain.weights() is None or not all(map(_is_known, parts)):
        return None
    tables = [table for x in (model, *parts) for table in (x._parameters, x._buffers)]
    return (
        None if encoder.obstacle({}, stack) else _Replayable(Graphs(), list(filter(None, tables)))
    )


def _is_known(part: nn.Module) -> bool:
    """A replay runs no Python."""
    return (
        type(part).__module__.startswith(("torch.nn.", "transformers."))
        and (type(part) is nn.ModuleList or can_be_skipped(part))
        and not (part.training or has_own_tensors(part) or vars(part).get("max_norm"))
    )


def replay_model(model: nn.Module, encoder: Any, call: Call, forward: Callable[..., Any]) -> Any:
    """`forward(**call)`, for a call without padding, or None if it has no graph."""
    ids = call.get("input_ids")
    if not (getattr(encoder, "cuda_graphs", False) and ids is not None and can_replay(ids)):
        return None
    options = {name: x for name, x in call.items() if x is not None}
    inputs = {
        name: options.pop(name) for name in ("input_ids", "token_type_ids") if name in options
    }
    if (
        ids.dim() != 2
        or ids.numel() > MOST_TOKENS
        or options.keys() - {"return_dict"}
        or not all(
            type(x) is Tensor and x.shape == ids.shape and x.device == ids.device
            for x in inputs.values()
        )
        or global_observer()
        or (found := _replayable(model, encoder)) is None
    ):
        return None

    def run(*tensors: Tensor) -> Any:
        token = in_whole_model.set(True)
        try:
            return forward(**dict(zip(inputs, tensors, strict=True)), **options)
        finally:
            in_whole_model.reset(token)

    shapes = ids.shape, ids.device, *(x.dtype for x in inputs.values())
    return found.graphs.run(
        hash_of_places([x for table in found.tables for x in table.values() if x is not None]),
        (shapes, tokens_needed_from(encoder), settings(), *options.values()),
        list(inputs.values()),
        len(ids),
        run,
        partial(tree_map_only, Tensor, Tensor.clone),
    )
