from fusedformer.models.families.schema import (
    Attention,
    Family,
    FeedForward,
    Layer,
    PoolingHead,
    RotaryStack,
)
from fusedformer.models.needed_tokens import NeededTokens


def _head(for_cls: NeededTokens) -> PoolingHead:
    needs = {"cls": for_cls, "mean": NeededTokens.REAL}
    return PoolingHead(
        {}, "model", needs=lambda head, call: needs.get(head.config.classifier_pooling)
    )


MODERNBERT = Family(
    "ModernBERT",
    "modernbert",
    {
        "ModernBertEncoderLayer": Layer(
            Attention(
                bypassed={"attn": "ModernBertAttention"},
                norm="attn_norm",
                module="attn",
                projections=("attn.Wqkv",),
                head_size="attn.head_dim",
                weights_dropout="attn.attention_dropout",
                output="attn.Wo",
                dropout="attn.out_drop",
                is_rotary=True,
            ),
            FeedForward(
                bypassed={"mlp": "ModernBertMLP"},
                norm="mlp_norm",
                expand="mlp.Wi",
                stacked="mlp.Wi",
                activation="mlp.act",
                hidden_dropout="mlp.drop",
                contract="mlp.Wo",
            ),
            norm_first=True,
        ),
        "ModernBertModel": RotaryStack(
            "layers",
            ("final_norm",),
            keeps_first=True,
            window=lambda config: (config.sliding_window, config.sliding_window),
            has_layer_types=True,
        ),
        "ModernBertForSequenceClassification": _head(NeededTokens.FIRST),
        "ModernBertForMultipleChoice": _head(NeededTokens.FIRST_REAL),
    },
    bases={"ModernBertModel": ""},
    parameters=("position_embeddings",),
)
