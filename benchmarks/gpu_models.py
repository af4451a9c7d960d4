"""The GPU script's cases for whole models: bert-base in bfloat16, with random weights."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import fusedformer as ff
from common import encoder_operations
from fusedformer.cli.batches import sample_lengths, token_batch
from gpu_cases import OURS, Case, compiled_peers

_TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


class NestedEncoder(nn.Module):
    """The same arithmetic in `nn.TransformerEncoder`, whose fast path skips padding."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        config = bert.config
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        layer = nn.TransformerEncoderLayer(*sizes, activation="gelu", batch_first=True)
        self.embeddings, self.pooler = bert.embeddings, bert.pooler
        self.encoder = nn.TransformerEncoder(layer, config.num_hidden_layers, mask_check=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor]:
        x = self.encoder(self.embeddings(input_ids), src_key_padding_mask=attention_mask == 0)
        return (self.pooler(x),)


def model_cases(device: str, tiny: bool, training: bool, compiled: bool) -> Iterator[Case]:
    config = transformers.BertConfig(**(_TINY if tiny else {}))
    stock = transformers.BertForSequenceClassification(config)
    stock = stock.to(device, torch.bfloat16).train(training)
    models = {OURS: ff.fuse(copy.deepcopy(stock)), "Hugging Face SDPA": stock}
    if not training:
        models[f"{OURS}, graphs"] = ff.fuse(copy.deepcopy(stock), cuda_graphs=True)
    if not compiled:
        models["Hugging Face eager"] = copy.deepcopy(stock)
        models["Hugging Face eager"].set_attn_implementation("eager")
    if not (training or compiled):
        models["nested nn.TransformerEncoder"] = (
            NestedEncoder(stock.bert).to(device, stock.dtype).eval()
        )

    for name, lengths in _workloads(tiny, training, compiled).items():
        batch = {key: x.to(device) for key, x in token_batch(lengths).items()}
        contenders = models | (compiled_peers(stock, tiny) if compiled else {})
        yield Case(
            f"bert-base, {name}{', training' if training else ''}",
            {peer: partial(_step, model, batch) for peer, model in contenders.items()},
            operations=encoder_operations(config, lengths) * (3 if training else 1),
        )


def _workloads(tiny: bool, training: bool, compiled: bool) -> dict[str, list[int]]:
    """Compiling takes about a minute for each, so those stages have fewer."""
    if tiny:
        return {"2 queries": [5, 3]}
    counts = (64,) if compiled else (32, 256)
    ragged = {
        f"{count} {kind}": sample_lengths(kind, count, seed=0)
        for kind in ("pairs", "passages")
        for count in counts
    }
    if training:
        return ragged
    queries = {f"1 query of {n} tokens": [n] for n in ((32,) if compiled else (16, 32, 128))}
    return queries | ragged | {"64×512": [512] * 64}


def _step(model: Any, batch: dict[str, Tensor]) -> Tensor:
    torch.compiler.cudagraph_mark_step_begin()
    with torch.set_grad_enabled(model.training):
        logits = model(**batch)[0]
        if model.training:
            torch.autograd.grad(logits.sum(), list(model.parameters()))
    return logits
