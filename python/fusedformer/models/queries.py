"""An ordinary call of a BERT-like model in inference, from its ids to its pooler.

The Python around a short query's layers takes as long as they do: on a CPU because the weights
evict it from the caches, and on a GPU because the card is quick. This leaves out the model's
wrappers and the call of each module.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.layers import binding
from fusedformer.layers.description import Dense, Norm
from fusedformer.layers.inspection import can_be_skipped, is_plain
from fusedformer.layers.memo import remembered
from fusedformer.layers.steps import STEPS
from fusedformer.models.encoder import FusedEncoder
from fusedformer.models.families import schema
from fusedformer.models.families.paths import find, why_unknown
from fusedformer.models.fused_module import Call
from fusedformer.models.graphs.cache import Graphs
from fusedformer.models.stack import BoundStack
from fusedformer.ops import tracing

_INPUTS = ("input_ids", "token_type_ids", "attention_mask")
# Any other argument must be None.
_IDLE = {"return_dict": True, "output_attentions": False, "output_hidden_states": False}


class BoundModel(NamedTuple):
    embeddings: Any
    # The parameters of the tables of words, positions and, if there is one, token types.
    tables: list[dict[str, Any]]
    counts_tokens: bool
    norm: Norm
    projection: Dense | None
    encoder: FusedEncoder
    stack: BoundStack
    pooler: Dense | None
    output_class: Any
    # Any change to the model's modules drops these.
    graphs: Graphs
    every_table: list[dict[str, Any]]

    def run(
        self, ids: Tensor, types: Tensor | None = None, mask: Tensor | None = None
    ) -> list[Tensor]:
        """The last hidden states, and any pooler's output. `mask` is the encoder's."""
        x = STEPS.add_norm(self._embed(ids, types), None, 0.0, self.norm)
        x = x if self.projection is None else STEPS.project(x, self.projection)
        x = self.encoder.run_unseen(x, mask, self.stack)
        return [x] if self.pooler is None else [x, STEPS.project(x[:, 0], self.pooler, "tanh")]

    def _embed(self, ids: Tensor, types: Tensor | None) -> Tensor:
        words, positions, *of_types = (table["weight"] for table in self.tables)
        if self.counts_tokens:
            is_token = ids != (padding := self.embeddings.padding_idx)
            places = is_token.cumsum(1) * is_token + padding
        else:
            places = self.embeddings.position_ids[:, : ids.shape[1]]
        x = torch.embedding(words, ids)
        if of_types:
            types = self._default_types(places) if types is None else types
            x = x + torch.embedding(of_types[0], types)
        return x + torch.embedding(positions, places)

    def _default_types(self, places: Tensor) -> Tensor:
        by_place = getattr(self.embeddings, "token_type_ids", None)
        if by_place is None:
            return torch.zeros_like(places)
        return by_place.expand(len(places), -1).gather(1, places)


def bound_for(model: Any, call: Call) -> BoundModel | None:
    """None unless this is an ordinary call, and nothing could tell that modules are not called."""
    ids, types = call.get("input_ids"), call.get("token_type_ids")
    if (
        torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or tracing.active()
        or not (type(ids) is Tensor and ids.dim() == 2 and ids.numel())
        or not (types is None or (type(types) is Tensor and types.shape == ids.shape))
        or not all(x is None or name in _INPUTS or x is _IDLE.get(name) for name, x in call.items())
    ):
        return None
    found = bound_model(model)
    return None if found is None or found.encoder.obstacle({}, found.stack) else found


def bound_model(model: Any) -> BoundModel | None:
    return remembered(model, _bind)


def _bind(model: Any) -> BoundModel | None:
    paths: schema.BaseModel | None = model.family.base_model
    encoder, config = model._stack(), model.config
    if paths is None or not (isinstance(encoder, FusedEncoder) and can_be_skipped(encoder)):
        return None
    stack, modules = encoder.bound({}), list(model.modules())
    if (
        stack.whole is None
        or why_unknown(model, paths.bypassed, model.family.module)
        or any(x.training for x in modules)
        or any(getattr(config, name) is not usual for name, usual in _IDLE.items())
        or vars(config).get("is_decoder")
        or "is_causal" in vars(config)
    ):
        return None

    embeddings = model.embeddings
    names = ["word", "position", *["token_type"] * paths.has_token_types]
    tables = [find(embeddings, f"{name}_embeddings") for name in names]
    norm = binding.norm(embeddings.LayerNorm)
    parts = find(model, paths.projection), find(model, paths.pooler)
    projection, pooler, entry = (
        None if part is None else binding.projection(part)
        for part in (*parts, find(encoder, encoder._description.entry))
    )
    if not (
        all(map(_is_plain_table, tables))
        and isinstance(norm, Norm)
        and binding.dropout(embeddings.dropout) == 0
        and isinstance(projection, Dense | None)
        and isinstance(pooler, Dense | None)
        and isinstance(entry, Dense | None)
        and (pooler is None or is_plain(find(model, paths.pooler_activation), nn.Tanh))
    ):
        return None
    return BoundModel(
        embeddings,
        [table._parameters for table in tables],
        paths.counts_tokens,
        norm,
        projection,
        encoder,
        stack,
        pooler,
        getattr(sys.modules[model.family.module], paths.output_class),
        Graphs(),
        [table for x in modules for table in (x._parameters, x._buffers) if table],
    )


def _is_plain_table(table: Any) -> bool:
    return (
        is_plain(table, nn.Embedding)
        and type(table._parameters.get("weight")) in tracing.PLAIN_TENSORS
        and table.max_norm is None
    )
