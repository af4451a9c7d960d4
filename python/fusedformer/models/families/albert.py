"""ALBERT, which runs the same few layers again and again."""

from typing import Any

from fusedformer.models.families.schema import (
    Attention,
    BaseModel,
    Encoder,
    Family,
    FeedForward,
    Layer,
    PoolingHead,
)


def _layers(encoder: Any) -> list[Any]:
    depth, groups = encoder.config.num_hidden_layers, encoder.config.num_hidden_groups
    visited = (encoder.albert_layer_groups[int(i / (depth / groups))] for i in range(depth))
    return [layer for group in visited for layer in getattr(group, "albert_layers", [group])]


_POOLING_HEAD = PoolingHead({"albert": "AlbertModel"}, "albert.encoder")

ALBERT = Family(
    "ALBERT",
    "albert",
    {
        "AlbertLayer": Layer(
            Attention(
                bypassed={"attention": "AlbertAttention"},
                module="attention",
                projections=("attention.query", "attention.key", "attention.value"),
                head_size="attention.attention_head_size",
                scale="attention.scaling",
                weights_dropout="attention.attention_dropout.p",
                output="attention.dense",
                dropout="attention.output_dropout",
                norm="attention.LayerNorm",
            ),
            FeedForward(
                bypassed={},
                expand="ffn",
                activation="activation",
                contract="ffn_output",
                norm="full_layer_layer_norm",
                chunk_size="chunk_size_feed_forward",
            ),
        ),
        "AlbertTransformer": Encoder(_layers, entry="embedding_hidden_mapping_in"),
        "AlbertForSequenceClassification": _POOLING_HEAD,
        "AlbertForMultipleChoice": _POOLING_HEAD,
    },
    bases={"AlbertModel": "encoder"},
    base_model=BaseModel(
        bypassed={"embeddings": "AlbertEmbeddings"},
        output_class="BaseModelOutputWithPooling",
        pooler="pooler",
        pooler_activation="pooler_activation",
    ),
)
