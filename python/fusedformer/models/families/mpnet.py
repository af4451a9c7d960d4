from typing import Any

import torch
from torch import Tensor

from fusedformer.models.families.bert import feed_forward, pooler_head, reader_head
from fusedformer.models.families.schema import Attention, BaseModel, Encoder, Family, Layer


def _relative_bias(encoder: Any, length: int) -> Tensor:
    table = encoder.relative_attention_bias
    distances = torch.arange(1 - length, length, device=table.weight.device)
    return table(encoder.relative_position_bucket(distances)).t().contiguous()


MPNET = Family(
    "MPNet",
    "mpnet",
    {
        "MPNetLayer": Layer(
            Attention(
                bypassed={"attention": "MPNetAttention", "attention.attn": "MPNetSelfAttention"},
                module="attention.attn",
                projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
                head_size="attention.attn.attention_head_size",
                weights_dropout="attention.attn.dropout",
                output="attention.attn.o",
                dropout="attention.dropout",
                norm="attention.LayerNorm",
            ),
            feed_forward("MPNet"),
            also_returns=(),
        ),
        "MPNetEncoder": Encoder(
            "layer", ("relative_attention_bias",), relative_bias=_relative_bias
        ),
        "MPNetForSequenceClassification": reader_head(
            "MPNet", "mpnet", "classifier", "ClassificationHead"
        ),
        "MPNetForMultipleChoice": pooler_head("MPNet", "mpnet"),
    },
    bases={"MPNetModel": "encoder"},
    base_model=BaseModel(
        bypassed={"embeddings": "MPNetEmbeddings", "pooler?": "MPNetPooler"},
        output_class="BaseModelOutputWithPooling",
        has_token_types=False,
        counts_tokens=True,
    ),
)
