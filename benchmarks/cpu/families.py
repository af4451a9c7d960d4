"""Every family, fused against unfused, from one short sample to a large batch.

The models have their published widths, but random weights and at most four layers a stack.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from rich import print

import fusedformer as ff
from benchmarks.common import RESULTS, save
from benchmarks.cpu import onednn
from fusedformer.cli.batches import sample_lengths, token_batch
from fusedformer.cli.timing import race

_LAYERS = {"num_hidden_layers": 4}
_BART_BASE = {"d_model": 768} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 4, "attention_heads": 12, "ffn_dim": 3072}.items()
}
_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
DEBERTA_V3 = _BASE | {
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
_SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
_SMOLLM2 = dict(zip(_SIZES, (576, 1536, 9, 3), strict=True))
_QWEN3 = dict(zip(_SIZES, (1024, 3072, 16, 8), strict=True))
_FLAN = {"feed_forward_proj": "gated-gelu", "d_ff": 1024, "num_heads": 6}
_T5 = {"num_layers": 4, "decoder_start_token_id": 0}
MODELS = {
    "BERT": ("BertModel", _LAYERS),
    "RoBERTa": ("RobertaModel", _LAYERS),
    "XLM-RoBERTa": ("XLMRobertaModel", _LAYERS),
    "DistilBERT": ("DistilBertModel", _LAYERS),
    "MPNet": ("MPNetModel", _LAYERS),
    "ELECTRA": ("ElectraModel", _LAYERS),
    "ALBERT": ("AlbertModel", _LAYERS | _BASE),
    "DeBERTa-v3": ("DebertaV2Model", _LAYERS | DEBERTA_V3),
    "ModernBERT": ("ModernBertModel", _LAYERS),
    "NomicBERT": ("NomicBertModel", _LAYERS),
    "ViT": ("ViTModel", _LAYERS),
    "DINOv2": ("Dinov2Model", _LAYERS),
    "SigLIP": ("SiglipVisionModel", _LAYERS),
    "wav2vec2": ("Wav2Vec2Model", _LAYERS),
    "Llama": ("LlamaForCausalLM", _LAYERS | _SMOLLM2),
    "Qwen3": ("Qwen3Model", _LAYERS | _QWEN3),
    "GPT-2": ("GPT2LMHeadModel", _LAYERS),
    "BART": ("BartForConditionalGeneration", _BART_BASE),
    "T5": ("T5ForConditionalGeneration", _T5),
    "Flan-T5": ("T5ForConditionalGeneration", _T5 | _FLAN),
    "Whisper": ("WhisperForConditionalGeneration", {"begin_suppress_tokens": None}),
}
# An image or a recording is many tokens.
BATCHES = {
    "input_ids": (1, 8, 64),
    "pixel_values": (1, 4, 16),
    "input_features": (1, 2, 4),
    "input_values": (1, 2, 4),
}
SIZES = ("one", "small", "large")
NEW_TOKENS = 8


def main(
    only: Annotated[list[str] | None, typer.Option(help="A model's name; may be repeated")] = None,
    rounds: int = 3,
    dtype: Annotated[str, typer.Option(help="float32 or bfloat16")] = "float32",
    output: Path | None = None,
) -> None:
    transformers.logging.set_verbosity_error()
    results = []
    for name in only or MODELS:
        head, options = MODELS[name]
        cls = getattr(transformers, head)
        stock = cls(cls.config_class(**options)).eval().to(getattr(torch, dtype))
        models = {"fused": ff.fuse(copy.deepcopy(stock)), "unfused": stock}
        if dtype == "float32":  # torch's bfloat16 products are oneDNN's anyway
            models[onednn.NAME] = onednn.copy_of(stock)
        for row, call in workloads(stock):
            seconds = race({key: partial(call, model) for key, model in models.items()}, rounds)
            fused = seconds.pop("fused")
            speedups = {key: round(time / fused, 2) for key, time in seconds.items()}
            results.append({"model": name, **row, "speedup": speedups})
            print(*results[-1].values())
    save(output or RESULTS / f"families-{dtype}.json", results, ("transformers",))


def workloads(model: Any) -> Iterator[tuple[dict[str, Any], Callable[[Any], Any]]]:
    batches = dict(zip(SIZES, BATCHES[model.main_input_name], strict=True))
    for call in (forward, generate) if model.can_generate() else (forward,):
        for size, samples in batches.items():
            row = {"call": call.__name__, "batch": size, "samples": samples}
            yield row, partial(call, inputs=inputs_for(model, samples))


def inputs_for(model: Any, samples: int) -> dict[str, Any]:
    name = model.main_input_name
    if name == "input_ids":
        return token_batch(sample_lengths("sentences", samples, 0))
    shape = {"pixel_values": (3, 224, 224), "input_values": (48_000,)}.get(name, (80, 3000))
    return {name: torch.randn(samples, *shape, dtype=model.dtype)}


@torch.inference_mode()
def forward(model: Any, inputs: dict[str, Any]) -> None:
    if model.config.is_encoder_decoder:
        samples = len(inputs[model.main_input_name])
        inputs = inputs | {"decoder_input_ids": torch.full((samples, NEW_TOKENS), 5)}
    model(**inputs)


def generate(model: Any, inputs: dict[str, Any]) -> None:
    model.generate(**inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)


if __name__ == "__main__":
    typer.run(main)
