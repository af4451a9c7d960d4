"""BERT, and the families that have its layers under other names."""

from fusedformer.models.families.schema import (
    Attention,
    BaseModel,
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


def _pooled_model(prefix: str, counts_tokens: bool = False) -> BaseModel:
    return BaseModel(
        bypassed={"embeddings": f"{prefix}Embeddings", "pooler?": f"{prefix}Pooler"},
        output_class="BaseModelOutputWithPoolingAndCrossAttentions",
        counts_tokens=counts_tokens,
    )


def _family(
    name: str, folder: str, prefix: str, base_model: BaseModel, heads: dict[str, Description]
) -> Family:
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
        base_model=base_model,
    )


def _roberta(name: str, folder: str, prefix: str) -> Family:
    classifier = reader_head(prefix, "roberta", "classifier", "ClassificationHead")
    heads: dict[str, Description] = {
        "ForSequenceClassification": classifier,
        "ForMultipleChoice": pooler_head(prefix, "roberta"),
    }
    return _family(name, folder, prefix, _pooled_model(prefix, counts_tokens=True), heads)


BERT = _family(
    "BERT",
    "bert",
    "Bert",
    _pooled_model("Bert"),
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
    BaseModel(
        bypassed={"embeddings": "ElectraEmbeddings"},
        output_class="BaseModelOutputWithPastAndCrossAttentions",
        projection="embeddings_project",
        pooler=None,
    ),
    {
        "ForSequenceClassification": reader_head(
            "Electra", "electra", "classifier", "ClassificationHead"
        ),
        "ForMultipleChoice": reader_head(
            "Electra", "electra", "sequence_summary", "SequenceSummary"
        ),
    },
)
