"""BART, and the families that have its layers, some with the norms first."""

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


def _family(
    name: str,
    folder: str,
    prefix: str,
    generator: str | None = "ForConditionalGeneration",
    *,
    norm_first: bool = False,
) -> Family:
    """Without a `generator`, the source has no padding."""
    own, cross = (_attention(f"{prefix}Attention", path) for path in ("self_attn", "encoder_attn"))
    clamp, last_norm = (clamp_always, ("layer_norm",)) if norm_first else (clamp_overflow, ())
    classes: dict[str, Description] = {
        "EncoderLayer": Layer(own, _FEED_FORWARD, norm_first=norm_first, clamp=clamp),
        "DecoderLayer": Layer(own, _FEED_FORWARD, cross, norm_first=norm_first),
        "Encoder": Stack("layers", last_norm, has_padding=generator is not None),
        "Decoder": Stack("layers", last_norm),
    }
    if generator is not None:
        between = {"model": f"{prefix}Model", "model.decoder": f"{prefix}Decoder"}
        classes[generator] = Generator(between, "model.encoder", "model.decoder")
    return Family(name, folder, {prefix + cls: x for cls, x in classes.items()})


BART = _family("BART", "bart", "Bart")
MARIAN = _family("Marian", "marian", "Marian", "MTModel")
MBART = _family("mBART", "mbart", "MBart", norm_first=True)
M2M100 = _family("M2M100 and NLLB", "m2m_100", "M2M100", norm_first=True)
WHISPER = _family("Whisper", "whisper", "Whisper", None, norm_first=True)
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
