"""Small random models of every family, and inputs for them."""

import copy
import importlib

import torch
import transformers

import fusedformer as ff
from conformance import randomize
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
CONFIGS = {
    "bert": _TOKENS | _BERT,
    "roberta": _TOKENS | _BERT,
    "xlm-roberta": _TOKENS | _BERT,
    "mpnet": _TOKENS | _BERT,
    "electra": _TOKENS | _BERT | {"embedding_size": 16},
    "distilbert": _TOKENS
    | {"dim": WIDTH, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "initializer_range": 0.15},
    "vit": _BERT | {"image_size": 8, "patch_size": 4, "encoder_stride": 4},
    "gpt2": _TOKENS | {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "initializer_range": 0.15},
    "bart": _BART | {"max_position_embeddings": 32, "forced_eos_token_id": None},
    "t5": _TOKENS
    | {"d_model": WIDTH, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 1, "feed_forward_proj": "gated-gelu"},
    "whisper": _BART
    | {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 32}
    | {"suppress_tokens": None, "begin_suppress_tokens": None, "classifier_proj_size": 8},
}
HEADS = [
    name
    for family in FAMILIES
    for name in importlib.import_module(family.module).__all__
    if ("For" in name or name.endswith("Model")) and "pretrained" not in name.lower()
]


def pair(head, skip_padding=None, **options):
    """A fused model and an unfused copy, in evaluation mode."""
    cls = getattr(transformers, head)
    config = cls.config_class(**CONFIGS[cls.config_class.model_type] | options)
    stock = randomize(cls(config)).eval()
    return ff.fuse(copy.deepcopy(stock), skip_padding=skip_padding), stock


def inputs_for(model, kind="right", convert=lambda x: x):
    """Three samples. Text has six positions, and a target four."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    name, generator = type(model).__name__, torch.Generator().manual_seed(0)
    text = batch(kind)
    text["input_ids"] = text["input_ids"].clamp(min=END + 1) * text["attention_mask"]
    if model.main_input_name == "input_ids":
        inputs = text
    else:
        shape = (3, 3, 8, 8) if model.main_input_name == "pixel_values" else (3, 4, 12)
        values = torch.randn(shape, generator=generator).to(model.dtype)
        inputs = {model.main_input_name: convert(values)}
    if model.config.is_encoder_decoder and name.endswith("SequenceClassification"):
        inputs["input_ids"][:, 1] = END  # which they pool
    elif hasattr(model, "decoder") or name.endswith(("Generation", "BartForQuestionAnswering")):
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
