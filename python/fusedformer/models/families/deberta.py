"""DeBERTa-v2, whose classes v3 uses too."""

from fusedformer.models.families.bert import feed_forward
from fusedformer.models.families.schema import (
    Attention,
    DisentangledEncoder,
    DisentangledModel,
    Family,
    Layer,
    PoolingHead,
)

_POOLING_HEAD = PoolingHead(
    {"deberta": "DebertaV2Model"}, "deberta.encoder", "pooler", "ContextPooler"
)

DEBERTA = Family(
    "DeBERTa-v2 and v3",
    "deberta_v2",
    {
        "DebertaV2Layer": Layer(
            Attention(
                bypassed={
                    "attention": "DebertaV2Attention",
                    "attention.self": "DisentangledSelfAttention",
                    "attention.output": "DebertaV2SelfOutput",
                },
                module="attention.self",
                projections=tuple(f"attention.self.{x}_proj" for x in ("query", "key", "value")),
                head_size="attention.self.attention_head_size",
                weights_dropout="attention.self.dropout",
                output="attention.output.dense",
                dropout="attention.output.dropout",
                norm="attention.output.LayerNorm",
                is_disentangled=True,
            ),
            feed_forward("DebertaV2"),
            also_returns=("attention_weights",),
        ),
        "DebertaV2Encoder": DisentangledEncoder("layer", unless=("conv?",)),
        "DebertaV2Model": DisentangledModel(),
        "DebertaV2ForSequenceClassification": _POOLING_HEAD,
        "DebertaV2ForMultipleChoice": _POOLING_HEAD,
    },
    bases={"DebertaV2Model": "encoder"},
    parameters=("query_states", "relative_pos", "rel_embeddings"),
)
