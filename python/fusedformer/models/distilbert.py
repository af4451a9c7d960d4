from fusedformer.models.family import Encoder, Family, Layer, PoolingHead
from fusedformer.models.layout import Layout

_POOLING_HEAD = PoolingHead(
    Layout({"distilbert": "DistilBertModel"}, stack="distilbert.transformer")
)

DISTILBERT = Family(
    "DistilBERT",
    "distilbert",
    {
        "TransformerBlock": Layer(
            Layout(
                {"attention": "DistilBertSelfAttention"},
                module="attention",
                query="attention.q_lin",
                key="attention.k_lin",
                value="attention.v_lin",
                head_size="attention.attention_head_size",
                scale="attention.scaling",
                weights_dropout="attention.dropout.p",
                output="attention.out_lin",
                norm="sa_layer_norm",
            ),
            Layout(
                {"ffn": "FFN"},
                expand="ffn.lin1",
                activation="ffn.activation",
                contract="ffn.lin2",
                dropout="ffn.dropout",
                norm="output_layer_norm",
                chunk_size="ffn.chunk_size_feed_forward",
            ),
        ),
        "Transformer": Encoder(Layout({}, layers="layer")),
        "DistilBertForSequenceClassification": _POOLING_HEAD,
        "DistilBertForMultipleChoice": _POOLING_HEAD,
    },
    projections={"DistilBertForMaskedLM": ("vocab_transform", "vocab_projector")},
    bases={"DistilBertModel": Layout({}, stack="transformer")},
)
