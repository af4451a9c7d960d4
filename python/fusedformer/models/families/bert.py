"""BERT, and the families that have its layers under other names."""

from fusedformer.models.families.schema import (
    Attention,
    Description,
    Encoder,
    Family,
    FeedForward,
    Layer,
    PoolingHead,
    TokenHead,
)


def _attention(prefix: str, path: str, kind: str) -> Attention:
    return Attention(
        bypassed={
            path: f"{prefix}Attention",
            f"{path}.self": f"{prefix}{kind}Attention",
            f"{path}.output": f"{prefix}SelfOutput",
        },
        module=f"{path}.self",
        projections=(f"{path}.self.query", f"{path}.self.key", f"{path}.self.value"),
        head_size=f"{path}.self.attention_head_size",
        scale=f"{path}.self.scaling",
        weights_dropout=f"{path}.self.dropout.p",
        output=f"{path}.output.dense",
        dropout=f"{path}.output.dropout",
        norm=f"{path}.output.LayerNorm",
    )


def feed_forward(prefix: str) -> FeedForward:
    return FeedForward(
        bypassed={"intermediate": f"{prefix}Intermediate", "output": f"{prefix}Output"},
        expand="intermediate.dense",
        activation="intermediate.intermediate_act_fn",
        contract="output.dense",
        dropout="output.dropout",
        norm="output.LayerNorm",
        chunk_size="chunk_size_feed_forward?",
    )


def pooler_head(prefix: str, base: str) -> PoolingHead:
    containers = {base: f"{prefix}Model", f"{base}.pooler": f"{prefix}Pooler"}
    return PoolingHead(containers, f"{base}.encoder")


def reader_head(prefix: str, base: str, reader: str, reader_class: str) -> PoolingHead:
    return PoolingHead({base: f"{prefix}Model"}, f"{base}.encoder", reader, prefix + reader_class)


def _family(name: str, folder: str, prefix: str, heads: dict[str, Description]) -> Family:
    classes = {
        "Layer": Layer(
            _attention(prefix, "attention", "Self"),
            feed_forward(prefix),
            _attention(prefix, "crossattention", "Cross"),
        ),
        "Encoder": Encoder("layer", output_class="BaseModelOutputWithPastAndCrossAttentions"),
        **heads,
    }
    return Family(
        name,
        folder,
        {prefix + cls: description for cls, description in classes.items()},
        {f"{prefix}Model": "encoder"},
    )


def _roberta(name: str, folder: str, prefix: str) -> Family:
    classifier = reader_head(prefix, "roberta", "classifier", "ClassificationHead")
    heads: dict[str, Description] = {
        "ForSequenceClassification": classifier,
        "ForMultipleChoice": pooler_head(prefix, "roberta"),
    }
    return _family(name, folder, prefix, heads)


BERT = _family(
    "BERT",
    "bert",
    "Bert",
    {
        "LMPredictionHead": TokenHead(
            {"transform": "BertPredictionHeadTransform"},
            dense="transform.dense",
            activation="transform.transform_act_fn",
            norm="transform.LayerNorm",
            decoder="decoder",
        ),
        "ForSequenceClassification": pooler_head("Bert", "bert"),
        "ForMultipleChoice": pooler_head("Bert", "bert"),
        "ForNextSentencePrediction": pooler_head("Bert", "bert"),
    },
)
ROBERTA = _roberta("RoBERTa", "roberta", "Roberta")
XLM_ROBERTA = _roberta("XLM-RoBERTa", "xlm_roberta", "XLMRoberta")
CAMEMBERT = _roberta("CamemBERT", "camembert", "Camembert")
ELECTRA = _family(
    "ELECTRA",
    "electra",
    "Electra",
    {
        "ForSequenceClassification": reader_head(
            "Electra", "electra", "classifier", "ClassificationHead"
        ),
        "ForMultipleChoice": reader_head(
            "Electra", "electra", "sequence_summary", "SequenceSummary"
        ),
    },
)
