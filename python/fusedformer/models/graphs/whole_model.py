"""Replaying all of a base model from a graph: its embeddings, its layers and its pooler.

Around the layers of a short query, the host takes longer than the card does for all of it. The
embeddings know nothing of buckets, so these graphs are for one shape each, without padding.
"""

from torch import Tensor

from fusedformer.models.graphs.buckets import MOST_TOKENS
from fusedformer.models.graphs.replay import can_replay, hash_of_places, in_whole_model, settings
from fusedformer.models.needed_tokens import tokens_needed_from
from fusedformer.models.queries import BoundModel


def replay_model(model: BoundModel, ids: Tensor, types: Tensor | None) -> list[Tensor] | None:
    """`model.run(ids, types)`, or None if this call has no graph."""
    encoder, whole = model.encoder, model.stack.whole
    inputs = [ids] if types is None else [ids, types]
    if not (
        encoder.cuda_graphs
        and can_replay(ids)
        and ids.numel() <= MOST_TOKENS
        and inputs[-1].device == ids.device
        # A relative bias is worked out on the host.
        and encoder._description.relative_bias is None
        and whole is not None
        and whole.chain.reads_only_weights()
    ):
        return None

    def run(*tensors: Tensor) -> list[Tensor]:
        token = in_whole_model.set(True)
        try:
            return model.run(*tensors)
        finally:
            in_whole_model.reset(token)

    shapes = ids.shape, ids.device, *(x.dtype for x in inputs)
    return model.graphs.run(
        hash_of_places([x for table in model.every_table for x in table.values() if x is not None]),
        (shapes, tokens_needed_from(encoder), settings()),
        inputs,
        len(ids),
        run,
        lambda results: [x.clone() for x in results],
    )
