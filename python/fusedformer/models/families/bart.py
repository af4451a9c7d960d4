"""BART, and Whisper, which has its layers with the norms first."""

from fusedformer.models.families.clamps import clamp_always, clamp_overflow
from fusedformer.models.families.schema import (
    Attention,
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

BART = Family(
    "BART",
    "bart",
    {
        "BartEncoderLayer": Layer(
            _attention("BartAttention", "self_attn"), _FEED_FORWARD, clamp=clamp_overflow
        ),
        "BartDecoderLayer": Layer(
            _attention("BartAttention", "self_attn"),
            _FEED_FORWARD,
            _attention("BartAttention", "encoder_attn"),
        ),
        "BartEncoder": Stack("layers"),
        "BartDecoder": Stack("layers"),
        "BartForConditionalGeneration": Generator(
            {"model": "BartModel", "model.decoder": "BartDecoder"}, "model.encoder", "model.decoder"
        ),
    },
    projections={"BartForConditionalGeneration": ("lm_head",), "BartForCausalLM": ("lm_head",)},
)

WHISPER = Family(
    "Whisper",
    "whisper",
    {
        "WhisperEncoderLayer": Layer(
            _attention("WhisperAttention", "self_attn"),
            _FEED_FORWARD,
            norm_first=True,
            clamp=clamp_always,
        ),
        "WhisperDecoderLayer": Layer(
            _attention("WhisperAttention", "self_attn"),
            _FEED_FORWARD,
            _attention("WhisperAttention", "encoder_attn"),
            norm_first=True,
        ),
        "WhisperEncoder": Stack("layers", ("layer_norm",), has_padding=False),
        "WhisperDecoder": Stack("layers", ("layer_norm",)),
    },
    projections={
        "WhisperForConditionalGeneration": ("proj_out",),
        "WhisperForCausalLM": ("proj_out",),
    },
)
