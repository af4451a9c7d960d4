"""BART, and Whisper, which has its layers with the norms first."""

from fusedformer.models.clamps import clamp_always, clamp_overflow
from fusedformer.models.family import Family, Generator, Layer, Stack
from fusedformer.models.layout import Layout


def _attention(cls: str, path: str) -> Layout:
    return Layout(
        {path: cls},
        module=path,
        query=f"{path}.q_proj",
        key=f"{path}.k_proj",
        value=f"{path}.v_proj",
        head_size=f"{path}.head_dim",
        scale=f"{path}.scaling",
        weights_dropout=f"{path}.dropout",
        output=f"{path}.out_proj",
        dropout="dropout",
        norm=f"{path}_layer_norm",
    )


_FEED_FORWARD = Layout(
    {},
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
        "BartEncoder": Stack(Layout({}, layers="layers")),
        "BartDecoder": Stack(Layout({}, layers="layers")),
        "BartForConditionalGeneration": Generator(
            Layout(
                {"model": "BartModel", "model.decoder": "BartDecoder"},
                stack="model.encoder",
                decoder="model.decoder",
            )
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
        "WhisperDecoder": Stack(Layout({}, layers="layers", norm="layer_norm")),
    },
    projections={
        "WhisperForConditionalGeneration": ("proj_out",),
        "WhisperForCausalLM": ("proj_out",),
    },
)
