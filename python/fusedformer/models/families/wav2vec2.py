from dataclasses import replace
from typing import Any

from fusedformer.models.families.schema import (
    Attention,
    Family,
    FeedForward,
    Layer,
    PoolingHead,
    Stack,
)
from fusedformer.models.needed_tokens import NeededTokens

_LAYER = Layer(
    Attention(
        bypassed={"attention": "Wav2Vec2Attention"},
        module="attention",
        projections=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        head_size="attention.head_dim",
        scale="attention.scaling",
        weights_dropout="attention.dropout",
        output="attention.out_proj",
        dropout="dropout",
        norm="layer_norm",
    ),
    FeedForward(
        bypassed={"feed_forward": "Wav2Vec2FeedForward"},
        expand="feed_forward.intermediate_dense",
        activation="feed_forward.intermediate_act_fn",
        hidden_dropout="feed_forward.intermediate_dropout",
        contract="feed_forward.output_dense",
        dropout="feed_forward.output_dropout",
        norm="final_layer_norm",
    ),
)


def _classifier_needs(head: Any, call: dict[str, Any]) -> NeededTokens | None:
    """An adapter's convolutions would mix the padding in."""
    return NeededTokens.REAL if head.wav2vec2.adapter is None else None


WAV2VEC2 = Family(
    "wav2vec2",
    "wav2vec2",
    {
        "Wav2Vec2EncoderLayer": _LAYER,
        "Wav2Vec2EncoderLayerStableLayerNorm": replace(
            _LAYER, norm_first=True, unless=("adapter_layer?",)
        ),
        "Wav2Vec2Encoder": Stack("layers"),
        "Wav2Vec2EncoderStableLayerNorm": Stack("layers", ("layer_norm",)),
        "Wav2Vec2ForSequenceClassification": PoolingHead(
            {"wav2vec2": "Wav2Vec2Model"},
            "wav2vec2.encoder",
            neighbours=("projector",),
            needs=_classifier_needs,
        ),
    },
)
