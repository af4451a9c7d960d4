"""Small random models of every family, and inputs for them."""

import copy
import importlib
import re
from importlib.util import find_spec

import pytest
import torch
import transformers

import fusedformer as ff
from conformance import conform_modules, kernel_calls, randomize
from fusedformer.models.families import FAMILIES
from tiny_bert import WIDTH, batch

PAD, END = 0, 2
_TOKENS = {"vocab_size": 50, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": END}
_BERT = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "initializer_range": 0.15,
}
_BART = _TOKENS | {
    "d_model": WIDTH,
    "init_std": 0.15,
    "decoder_start_token_id": 1,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
_LLAMA = _TOKENS | _BERT | {"num_key_value_heads": 2, "head_dim": 12}
_WINDOWS = {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}
_IMAGES = _BERT | {"image_size": 8, "patch_size": 4}
_T5 = (
    _TOKENS
    | {"d_model": WIDTH, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 1, "feed_forward_proj": "gated-gelu"}
)
_TRANSLATOR = _BART | {"max_position_embeddings": 32, "forced_eos_token_id": None}
_CAPTIONS = _TOKENS | _BERT | {"max_position_embeddings": 16}
CONFIGS = {
    "bert": _TOKENS | _BERT,
    "roberta": _TOKENS | _BERT,
    "xlm-roberta": _TOKENS | _BERT,
    "mpnet": _TOKENS | _BERT,
    "electra": _TOKENS | _BERT | {"embedding_size": 16},
    "distilbert": _TOKENS
    | {"dim": WIDTH, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "initializer_range": 0.15},
    "camembert": _TOKENS | _BERT,
    "albert": _TOKENS | _BERT | {"embedding_size": 16},
    "deberta-v2": _TOKENS
    | _BERT
    | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
    | {"position_buckets": 6, "max_relative_positions": 16, "norm_rel_ebd": "layer_norm"}
    | {"pooler_hidden_size": WIDTH},
    "modernbert": _TOKENS
    | _BERT
    | {"cls_token_id": 1, "sep_token_id": END, "local_attention": 4}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "nomic_bert": _TOKENS | _BERT,
    "gte": _TOKENS | _BERT,
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 3},
    "qwen2": _LLAMA | _WINDOWS | {"use_sliding_window": True},
    "qwen3": _LLAMA | _WINDOWS | {"use_sliding_window": True},
    "gemma3_text": _LLAMA | _WINDOWS | {"query_pre_attn_scalar": 9},
    "vit": _IMAGES | {"encoder_stride": 4},
    "dinov2": _IMAGES | {"mlp_ratio": 2},
    **{f"{name}_text_model": _CAPTIONS for name in ("clip", "siglip")},
    **{f"{name}_vision_model": _IMAGES for name in ("clip", "siglip")},
    **{name: {"text_config": _CAPTIONS, "vision_config": _IMAGES} for name in ("clip", "siglip")},
    "wav2vec2": _TOKENS
    | _BERT
    | {"conv_dim": [8, 8], "conv_kernel": [4, 2], "conv_stride": [2, 2], "layerdrop": 0.0}
    | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
    | {"tdnn_dim": [8], "tdnn_kernel": [2], "tdnn_dilation": [1], "classifier_proj_size": 8},
    "gpt2": _TOKENS | {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "initializer_range": 0.15},
    **dict.fromkeys(["bart", "marian", "mbart"], _TRANSLATOR),
    "m2m_100": _TRANSLATOR | {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0},
    "trocr": {name: x for name, x in _TRANSLATOR.items() if not name.startswith("encoder")},
    "t5": _T5,
    "mt5": _T5,
    "whisper": _BART
    | {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 32}
    | {"suppress_tokens": None, "begin_suppress_tokens": None, "classifier_proj_size": 8},
}
# Not every version of transformers has every family. Gemma 3's image tower is SigLIP's.
HEADS = [
    name
    for family in FAMILIES
    if find_spec(f"transformers.models.{family.folder}")
    for name in importlib.import_module(family.module).__all__
    if re.search(r"For|Model", name) and "pretrained" not in name.lower()
    if getattr(transformers, name).config_class.model_type != "gemma3"
]


def pair(head, skip_padding=None, **options):
    """A fused model and an unfused copy, in evaluation mode."""
    cls = getattr(transformers, head, None) or pytest.skip(f"this transformers has no {head}")
    config = cls.config_class(**copy.deepcopy(CONFIGS[cls.config_class.model_type]) | options)
    stock = randomize(cls(config)).eval()
    return ff.fuse(copy.deepcopy(stock), skip_padding=skip_padding), stock


def inputs_for(model, kind="right", convert=lambda x: x):
    """Three samples. Text has six positions, and a target four."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    name, generator = type(model).__name__, torch.Generator().manual_seed(0)

    def random(key):
        shape = {"pixel_values": (3, 3, 8, 8), "input_values": (3, 26)}.get(key, (3, 4, 12))
        return {key: convert(torch.randn(shape, generator=generator).to(model.dtype))}

    text = batch(kind)
    text["input_ids"] = text["input_ids"].clamp(min=END + 1) * text["attention_mask"]
    inputs = text if model.main_input_name == "input_ids" else random(model.main_input_name)
    # An x-vector has the deviation of the frames, which needs more than one.
    if model.main_input_name == "input_values" and kind == "right" and "XVector" not in name:
        inputs["attention_mask"] = text["attention_mask"].repeat_interleave(5, 1)[:, :26]
    if name in ("CLIPModel", "SiglipModel"):
        inputs |= random("pixel_values")
    if model.config.is_encoder_decoder and name.endswith("SequenceClassification"):
        inputs["input_ids"][:, 1] = END  # which they pool
    elif model.config.is_encoder_decoder and not re.search("Encoder|Token|Audio|Causal", name):
        inputs["decoder_input_ids"] = torch.randint(END + 1, 50, (3, 4), generator=generator)
    if name.endswith("MultipleChoice"):
        inputs = {key: x[None] for key, x in inputs.items()}
    return {key: x.to(model.device) for key, x in inputs.items()}


def tensors(out):
    """Every tensor of a model's output, those of its cache too."""
    if isinstance(out, torch.Tensor):
        return [out] if out.is_floating_point() else []
    if isinstance(out, (tuple, list, transformers.Cache)):
        return [x for part in out for x in tensors(part)]
    return tensors(list(out.values())) if isinstance(out, dict) else []


def layers_run(calls):
    """The number of tokens in each feed-forward that ran on a kernel."""
    shapes = [shape for name, shape in calls if name in ("feed_forward", "layer")]
    return [torch.Size(shape[:-1]).numel() for shape in shapes]


def check(fused, stock, kind="right", select=tensors, **options):
    def run(model, convert):
        return select(model(**inputs_for(model, kind, convert), **options))

    conform_modules(fused, stock, run)
    with torch.no_grad():
        conform_modules(fused, stock, run)


def tokens_in_layers(model, kind="right", **options):
    with kernel_calls() as calls:
        model(**inputs_for(model, kind), **options)
    return layers_run(calls)
