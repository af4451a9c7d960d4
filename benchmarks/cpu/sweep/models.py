"""Every module and family. They are small, so that the fixed costs weigh most."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

import fusedformer as ff
from benchmarks.cpu import onednn
from benchmarks.cpu.families import DEBERTA_V3
from benchmarks.cpu.sweep.subject import (
    INFERENCE,
    OURS,
    TORCH,
    TRAINING,
    Contender,
    Subject,
    label,
    random,
)

_BERT = {
    "hidden_size": 120,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 400,
}
_LLAMA = _BERT | {"num_key_value_heads": 1, "head_dim": 40}
_IMAGES = _BERT | {"image_size": 80, "patch_size": 16}
_T5 = {"d_model": 120, "d_kv": 40, "d_ff": 400, "num_layers": 2, "num_heads": 3}
_BART = {"d_model": 120} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 3), ("ffn_dim", 400))
}
_TOKENS = {
    "vocab_size": 500,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
# Families that share all their code with one of these are left out. The last two are of no family.
_CONFIGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["bert", "roberta", "electra", "mpnet", "albert"], _BERT),
    **dict.fromkeys(["modernbert", "nomic_bert", "gpt2", "clip_text_model"], _BERT),
    "distilbert": {"dim": 120, "n_layers": 2, "n_heads": 3, "hidden_dim": 400},
    "deberta-v2": DEBERTA_V3 | _BERT,
    **dict.fromkeys(["llama", "qwen3", "gemma3_text"], _LLAMA),
    **dict.fromkeys(["vit", "dinov2", "siglip_vision_model"], _IMAGES),
    "wav2vec2": _BERT
    | {"conv_dim": [32] * 7, "num_conv_pos_embedding_groups": 4, "layerdrop": 0.0}
    | {"mask_time_prob": 0.0},
    **dict.fromkeys(["bart", "marian"], _BART),
    "t5": _T5,
    "whisper": _BART | {"max_source_positions": 50},
    "gpt_neox": _BERT,
    "roformer": _BERT,
}
_BATCHES = {"tiny": (1, 3), "odd": (5, 37)}


def _subject(
    name: str,
    size: str,
    stock: nn.Module,
    call: Callable[..., Tensor],
    convert: Callable[[Any], Any] = ff.fuse,
) -> Subject:
    models = {OURS: convert(copy.deepcopy(stock)), TORCH: stock}
    if isinstance(stock, transformers.PreTrainedModel) and stock.dtype is torch.float32:
        models[onednn.NAME] = onednn.copy_of(stock)
    return Subject(name, size, {key: Contender(partial(call, x), x) for key, x in models.items()})


def modules(dtype: torch.dtype) -> Iterator[Subject]:
    for kind, shape in {"tiny": (1, 3, 12), "odd": (3, 45, 156), "long": (1, 700, 48)}.items():
        size, x, width = label(kind, *shape), [random(dtype, *shape)], shape[-1]
        norms = {OURS: ff.nn.LayerNorm(width, dtype=dtype), TORCH: nn.LayerNorm(width, dtype=dtype)}
        yield Subject("nn.LayerNorm", size, {key: Contender(m, m) for key, m in norms.items()}, x)
        options = {"batch_first": True, "dtype": dtype}
        attention = nn.MultiheadAttention(width, 3, **options)
        encoder = nn.TransformerEncoderLayer(width, 3, 3 * width, **options)
        decoder = nn.TransformerDecoderLayer(width, 3, 3 * width, **options)
        for name, stock, call in (
            ("nn.MultiheadAttention", attention, lambda m, x: m(x, x, x, need_weights=False)[0]),
            ("nn.MultiheadAttention, weights", attention, lambda m, x: m(x, x, x)[0]),
            ("nn.TransformerEncoderLayer", encoder, lambda m, x: m(x)),
            ("nn.TransformerDecoderLayer", decoder, lambda m, x: m(x, x)),
        ):
            yield _subject(name, size, stock, call)._replace(inputs=x)


def _build(name: str, dtype: torch.dtype, kind: Any = transformers.AutoModel) -> Any:
    config = transformers.AutoConfig.for_model(name, **_CONFIGS[name] | _TOKENS)
    return kind.from_config(config, dtype=dtype)


def _batches(model: Any) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for kind, (samples, tokens) in _BATCHES.items():
        ids = torch.randint(3, 500, (samples, tokens))
        mask = (torch.arange(tokens) < torch.linspace(tokens, 2, samples)[:, None]).long()
        name = model.main_input_name
        shapes = {"pixel_values": (3, 80, 80), "input_features": (80, 100), "input_values": (4000,)}
        if name in shapes:
            inputs = {name: random(model.dtype, samples, *shapes[name])}
        else:
            inputs = {"input_ids": ids, "attention_mask": mask}
        yield (
            label(kind, samples, tokens),
            inputs | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}),
        )


def _forward(inputs: dict[str, Tensor], model: Any) -> Tensor:
    return model(**inputs)[0]


def families(dtype: torch.dtype, convert: Callable[[Any], Any] = ff.fuse) -> Iterator[Subject]:
    for name in _CONFIGS:
        stock = _build(name, dtype)
        for size, inputs in _batches(stock):
            yield _subject(name, size, stock, partial(_forward, inputs), convert)


def quantized(dtype: torch.dtype) -> Iterator[Subject]:
    for subject in families(dtype, ff.quantize) if dtype is torch.float32 else ():
        yield subject._replace(passes=INFERENCE)


def generation(dtype: torch.dtype) -> Iterator[Subject]:
    causal, translating = transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM
    for name, kind in {
        "gpt2": causal,
        "qwen3": causal,
        "gpt_neox": causal,
        "t5": translating,
    }.items():
        stock = _build(name, dtype, kind)
        for size, inputs in _batches(stock):
            prompt = {key: inputs[key].flip(1) for key in ("input_ids", "attention_mask")}
            for beams in (1, 3):
                call = partial(_generate, prompt | {"num_beams": beams})
                yield _subject(f"{name}, {beams} beams", size, stock, call)._replace(
                    passes=INFERENCE
                )


def _generate(options: dict[str, Any], model: Any) -> Tensor:
    return model.generate(**options, min_new_tokens=5, max_new_tokens=5)


def fine_tuning(dtype: torch.dtype) -> Iterator[Subject]:
    kinds = {"bert": transformers.AutoModelForMaskedLM, "llama": transformers.AutoModelForCausalLM}
    for name, kind in kinds.items():
        stock = _build(name, dtype, kind)
        lora = peft.get_peft_model(
            copy.deepcopy(stock), peft.LoraConfig(target_modules="all-linear")
        )
        for size, inputs in _batches(stock):
            labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
            call = partial(_forward, inputs | {"labels": labels})
            for way, model in {"skip_logits": stock, "LoRA": lora}.items():
                convert = partial(ff.fuse, skip_logits=model is stock)
                yield _subject(f"{name}, {way}", size, model, call, convert)._replace(
                    passes=TRAINING
                )
