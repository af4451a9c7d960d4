from typing import Any

import torch
from torch import Tensor

from fusedformer.models.bert import feed_forward, pooler_head, reader_head
from fusedformer.models.family import Encoder, Family, Layer
from fusedformer.models.layout import Layout


def _relative_bias(encoder: Any, length: int) -> Tensor:
    table = encoder.relative_attention_bias
    distances = torch.arange(1 - length, length, device=table.weight.device)
    return table(encoder.relative_position_bucket(distances)).t().contiguous()


MPNET = Family(
    "MPNet",
    "mpnet",
    {
        "MPNetLayer": Layer(
            Layout(
                {"attention": "MPNetAttention", "attention.attn": "MPNetSelfAttention"},
                module="attention.attn",
                query="attention.attn.q",
                key="attention.attn.k",
                value="attention.attn.v",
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
            Layout({}, layers="layer", bias_table="relative_attention_bias"), _relative_bias
        ),
        "MPNetForSequenceClassification": reader_head(
            "MPNet", "mpnet", "classifier", "ClassificationHead"
        ),
        "MPNetForMultipleChoice": pooler_head("MPNet", "mpnet"),
    },
    projections={"MPNetLMHead": ("dense", "decoder")},
    bases={"MPNetModel": Layout({}, stack="encoder")},
)
