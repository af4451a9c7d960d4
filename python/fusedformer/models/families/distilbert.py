from fusedformer.models.families.schema import (
    Attention,
    BaseModel,
    Encoder,
    Family,
    FeedForward,
    Layer,
    PoolingHead,
)

_POOLING_HEAD = PoolingHead({"distilbert": "DistilBertModel"}, "distilbert.transformer")

DISTILBERT = Family(
    "DistilBERT",
    "distilbert",
    {
        "TransformerBlock": Layer(
            Attention(
                bypassed={"attention": "DistilBertSelfAttention"},
                module="attention",
                projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
                head_size="attention.attention_head_size",
                scale="attention.scaling",
                weights_dropout="attention.dropout.p",
                output="attention.out_lin",
                norm="sa_layer_norm",
            ),
            FeedForward(
                bypassed={"ffn": "FFN"},
                expand="ffn.lin1",
                activation="ffn.activation",
                contract="ffn.lin2",
                dropout="ffn.dropout",
                norm="output_layer_norm",
                chunk_size="ffn.chunk_size_feed_forward",
            ),
        ),
        "Transformer": Encoder("layer"),
        "DistilBertForSequenceClassification": _POOLING_HEAD,
        "DistilBertForMultipleChoice": _POOLING_HEAD,
    },
    bases={"DistilBertModel": "transformer"},
    base_model=BaseModel(
        bypassed={"embeddings": "Embeddings"},
        output_class="BaseModelOutput",
        has_token_types=False,
        pooler=None,
    ),
)
