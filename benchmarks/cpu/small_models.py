"""Any architecture of transformers at a small size, with inputs that it accepts."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

_MOST_WEIGHTS = 80_000_000
_WORDS, _SAMPLES, _LENGTH = 200, 2, 12

# A pattern of a config's fields -> their largest value
Recipe = dict[str, int]

_SHALLOW = {r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth": 2}
_TABLES = {
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|dff|n_inner|d_inner": 96,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|moe_(topk|k)|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r"\w*vocab_size\w*": _WORDS,
    r"sliding_window": 5,
}
_HEADS = {r"(\w+_)?(attention|key_value|kv)_heads|n_heads?|num_heads": 4}
_WIDTHS = (
    r"(\w+_)?hidden_size\w*|hidden_dim|d_model|n_embd|dim|\w*emb(ed|edding)?_(proj_)?(dim|size)"
)
_NARROW = (
    _TABLES
    | _HEADS
    | {
        _WIDTHS: 64,
        r"(\w+_)?head_dim|d_kv|d_head|kv_channels|(q|kv)_lora_rank": 16,
        r"rotary_dim": 8,
    }
)
# Some default configs leave these to the checkpoint.
_REQUIRED = "head_dim vocab_size num_key_value_heads num_experts_per_tok n_routed_experts".split()  # noqa: SIM905
# Smallest first. Many models tie other numbers to their depth, or to the size of a head.
_RECIPES: list[Recipe] = [
    {"num_key_value_heads": 2, "image_size": 64} | _NARROW | _SHALLOW,
    _NARROW | _SHALLOW,
    _NARROW,
    _TABLES | _HEADS | _SHALLOW | {_WIDTHS: 512},
    _TABLES | _SHALLOW,
    _SHALLOW,
]


def architectures() -> dict[str, str]:
    """Each model type's class: its language model, or else the bare one."""
    names = (
        modeling_auto.MODEL_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    )
    return {kind: x if isinstance(x, str) else x[0] for kind, x in sorted(names.items())}


@patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some would fetch a backbone
def build(name: str) -> tuple[Any, dict[str, Tensor]] | None:
    """None if no recipe gives a model that runs."""
    for recipe in _RECIPES:
        # Configs and models refuse sizes with every kind of error.
        with suppress(Exception):
            cls = getattr(transformers, name)
            config = _shrunk(cls.config_class(), recipe)
            with torch.device("meta"):
                if cls(config).num_parameters() > _MOST_WEIGHTS:
                    continue
            torch.manual_seed(0)
            model = _with_varied_weights(cls(config).float().eval())
            for inputs in _possible_inputs(model):
                with suppress(Exception), torch.no_grad():
                    found = tensors(model(**inputs))
                    if found and all(not x.isnan().any() for x in found):
                        return model, inputs
    return None


def tensors(out: Any) -> list[Tensor]:
    if isinstance(out, Tensor):
        return [out] if out.is_floating_point() and out.numel() else []
    parts = out.values() if isinstance(out, dict) else out if isinstance(out, (tuple, list)) else ()
    return [x for part in parts for x in tensors(part)]


def _shrunk(config: Any, recipe: Recipe) -> Any:
    fields, parts = config.to_dict(), vars(config)
    depth = fields.get("num_hidden_layers")
    for key, value in list(fields.items()):
        limit = next((size for pattern, size in recipe.items() if re.fullmatch(pattern, key)), None)
        if isinstance(parts.get(key), transformers.PreTrainedConfig):
            fields[key] = _shrunk(parts[key], recipe).to_dict()
        elif key in ("out_features", "out_indices", "per_layer_config"):  # which have defaults
            del fields[key]
        elif isinstance(value, list) and len(value) == depth and _SHALLOW.keys() <= recipe.keys():
            # One layer of each kind, where there are two.
            fields[key] = [value[0], next((x for x in value if x != value[0]), value[-1])]
        elif limit is not None and (type(value) is int or (value is None and key in _REQUIRED)):
            fields[key] = min(value or limit, limit) if value != 0 else 0
        elif re.search("_(token_id|index)$", key) and type(value) is int and value >= _WORDS:
            fields[key] = _WORDS - 1 - value % 50
    return type(config).from_dict(fields)


def _with_varied_weights(model: nn.Module) -> nn.Module:
    """Fresh biases and norms are zeros and ones, which would hide a mix-up among them."""
    for parameter in model.parameters():
        if parameter.dim() == 1 and parameter.is_floating_point():
            parameter.data.add_(torch.randn_like(parameter) / 10)
    return model


def _possible_inputs(model: Any) -> Iterator[dict[str, Tensor]]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    mask = torch.arange(_LENGTH) < torch.tensor([[_LENGTH], [_LENGTH - 5]])
    text = {"input_ids": torch.randint(4, 20, mask.shape), "attention_mask": mask.long()}
    target = {"decoder_input_ids": torch.randint(4, 20, (_SAMPLES, 4))}
    signals = list(_possible_signals(config))
    for given in (*(text | x for x in signals), text, *signals):
        for inputs in (given | target, given):
            if inputs.keys() <= accepted.keys():
                yield inputs


def _possible_signals(config: Any) -> Iterator[dict[str, Tensor]]:
    """Images, videos and sound."""
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else tuple(size)[:2]
    image = getattr(vision, "num_channels", 3), *size
    yield {"pixel_values": torch.randn(1 if size[0] > 256 else _SAMPLES, *image)}
    for name in ("pixel_values", "pixel_values_videos"):
        yield {name: torch.randn(1, getattr(vision, "num_frames", 2), *image)}
    bins = getattr(config, "num_mel_bins", 80)
    for shape in ((1, bins, 3000), *((_SAMPLES, 64, n) for n in (bins, 128, 160, 320))):
        yield {"input_features": torch.randn(shape)}
    for shape in ((_SAMPLES, 4000), (_SAMPLES, 1, 4000), (1, 1024, bins)):
        yield {"input_values": torch.randn(shape)}
