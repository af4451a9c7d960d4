"""BART, and the families that have its layers, some with the norms first."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedformer.models.families.clamps import clamp_always, clamp_overflow
from fusedformer.models.families.schema import (
    Attention,
    Description,
    Family,
    FeedForward,
    Generator,
    Layer,
    Stack,
)


def _attention(cls: str, path: str) -> Attention:
    return Attention(
        bypassed={path: cls},
        module=path,
        projections=(f"{path}.q_proj", f"{path}.k_proj", f"{path}.v_proj"),
        head_size=f"{path}.head_dim",
        scale=f"{path}.scaling",
        weights_dropout=f"{path}.dropout",
        output=f"{path}.out_proj",
        dropout="dropout",
        norm=f"{path}_layer_norm",
    )


_FEED_FORWARD = FeedForward(
    bypassed={},
    expand="fc1",
    activation="activation_fn",
    hidden_dropout="activation_dropout",
    contract="fc2",
    dropout="dropout",
    norm="final_layer_norm",
)


def _embed(stack: Any, ids: Tensor, positions: Tensor, cached: int) -> Tensor:
    x = stack.embed_tokens(ids) + stack.embed_positions(ids, cached, position_ids=positions[0])
    return stack.layernorm_embedding(x)


def _embed_marian(stack: Any, ids: Tensor, positions: Tensor, cached: int) -> Tensor:
    x = stack.embed_tokens(ids) * stack.embed_scale
    return x + stack.embed_positions(tuple(ids.shape), cached, position_ids=positions[0])


def _embed_m2m100(stack: Any, ids: Tensor, positions: Tensor, cached: int) -> Tensor:
    x = stack.embed_tokens(ids)
    return x + stack.embed_positions(ids, x, cached)


def _embed_whisper(stack: Any, ids: Tensor, positions: Tensor, cached: int) -> Tensor:
    x, each = stack.embed_tokens(ids), positions.expand_as(ids)
    return x + stack.embed_positions(ids, cached, position_ids=each)


def _with_bias(model: Any, logits: Tensor) -> Tensor:
    bias = getattr(model, "final_logits_bias", None)
    return logits if bias is None else logits + bias


def _family(
    name: str,
    folder: str,
    prefix: str,
    embed: Callable[..., Tensor] = _embed,
    *,
    generator: str = "ForConditionalGeneration",
    head: str = "lm_head",
    norm_first: bool = False,
    has_padding: bool = True,
) -> Family:
    own, cross = (_attention(f"{prefix}Attention", path) for path in ("self_attn", "encoder_attn"))
    clamp, last_norm = (clamp_always, ("layer_norm",)) if norm_first else (clamp_overflow, ())
    classes: dict[str, Description] = {
        "EncoderLayer": Layer(own, _FEED_FORWARD, norm_first=norm_first, clamp=clamp),
        "DecoderLayer": Layer(own, _FEED_FORWARD, cross, norm_first=norm_first),
        "Encoder": Stack("layers", last_norm, has_padding=has_padding),
        "Decoder": Stack("layers", last_norm),
        generator: Generator(
            decoder="model.decoder",
            norm="model.decoder.layer_norm" if norm_first else None,
            head=head,
            between={"model": f"{prefix}Model", "model.decoder": f"{prefix}Decoder"},
            has_encoder=True,
            source="model.encoder" if has_padding else None,
            output_class="Seq2SeqLMOutput",
            embed=embed,
            finish=_with_bias,
        ),
    }
    return Family(name, folder, {prefix + cls: x for cls, x in classes.items()})


BART = _family("BART", "bart", "Bart")
MARIAN = _family("Marian", "marian", "Marian", _embed_marian, generator="MTModel")
MBART = _family("mBART", "mbart", "MBart", norm_first=True)
M2M100 = _family("M2M100 and NLLB", "m2m_100", "M2M100", _embed_m2m100, norm_first=True)
WHISPER = _family(
    "Whisper",
    "whisper",
    "Whisper",
    _embed_whisper,
    head="proj_out",
    norm_first=True,
    has_padding=False,
)
# Its decoder hands its layers no keywords, so they run one by one.
TROCR = Family(
    "TrOCR",
    "trocr",
    {
        "TrOCRDecoderLayer": Layer(
            _attention("TrOCRAttention", "self_attn"),
            _FEED_FORWARD,
            _attention("TrOCRAttention", "encoder_attn"),
            also_returns=(),
        )
    },
)
