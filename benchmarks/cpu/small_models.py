"""Any architecture of transformers at a small size, with inputs that it accepts."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

_MOST_WEIGHTS = 60_000_000
_LAYERS, _HEADS, _WIDTH, _WORDS = 2, 4, 64, 200
_SAMPLES, _LENGTH = 2, 12
_DEPTHS = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth"
# A config's field -> its small value
_SIZES = {
    r"(\w+_)?hidden_size|hidden_dim|d_model|n_embd|dim|emb(ed|edding)?_(dim|size)": _WIDTH,
    r"word_embed_proj_dim|hidden_size_per_layer_input": _WIDTH,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|dff|n_inner|d_inner": 96,
    r"(\w+_)?(attention|key_value|kv)_heads|n_heads?|num_heads": _HEADS,
    r"(\w+_)?head_dim|d_kv|d_head|kv_channels|qk_(rope|nope)_head_dim": _WIDTH // _HEADS,
    r"(q|kv)_lora_rank": 16,
    r"rotary_dim": 8,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|moe_(topk|k)|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r"\w*vocab_size\w*": _WORDS,
    r"sliding_window": 5,
}


def architectures() -> dict[str, str]:
    """Each model type's class: its language model, or else the bare one."""
    names = (
        modeling_auto.MODEL_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    )
    # Building these would download their backbones.
    return {
        kind: name if isinstance(name, str) else name[0]
        for kind, name in sorted(names.items())
        if not kind.startswith("timm")
    }


def build(name: str) -> tuple[Any, dict[str, Tensor]] | None:
    """None if no recipe gives a model that runs."""
    for is_narrow in (True, False):
        # Configs and models refuse sizes with every kind of error.
        with suppress(Exception):
            cls = getattr(transformers, name)
            config = _shrunk(cls.config_class(), is_narrow)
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


def _shrunk(config: Any, is_narrow: bool) -> Any:
    fields = config.to_dict()
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in list(fields.items()):
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            fields[key] = _shrunk(part, is_narrow).to_dict()
        elif isinstance(value, list) and len(value) == depth and "layer" in key:
            # One layer of each kind, where there are two.
            fields[key] = [value[0], next((x for x in value if x != value[0]), value[0])]
        elif type(value) is not int:
            continue
        elif re.fullmatch(_DEPTHS, key):
            fields[key] = min(value, _LAYERS)
        elif is_narrow and re.fullmatch(r"\w+_token_(id|index)|\w+_index", key) and value >= _WORDS:
            fields[key] = _WORDS - 1 - value % 50
        elif is_narrow:
            sizes = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key))
            fields[key] = min(value, next(sizes, value))
    if is_narrow and fields.get("num_key_value_heads") and "kv_lora_rank" not in fields:
        fields["num_key_value_heads"] = _HEADS // 2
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
    for shape in ((1, bins, 3000), (_SAMPLES, 64, bins), (_SAMPLES, 64, 160)):
        yield {"input_features": torch.randn(shape)}
    for shape in ((_SAMPLES, 4000), (_SAMPLES, 1, 4000), (1, 1024, bins)):
        yield {"input_values": torch.randn(shape)}
