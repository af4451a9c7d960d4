from fusedformer.models.family import Family, Layout

BERT = Family(
    name="BERT",
    module="transformers.models.bert.modeling_bert",
    encoder_class="BertEncoder",
    encoder=Layout({}, layers="layer"),
    layer_class="BertLayer",
    layer=Layout(
        {
            "attention": "BertAttention",
            "attention.self": "BertSelfAttention",
            "attention.output": "BertSelfOutput",
            "intermediate": "BertIntermediate",
            "output": "BertOutput",
        },
        attention="attention.self",
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        projection="attention.output.dense",
        attention_dropout="attention.output.dropout",
        norm1="attention.output.LayerNorm",
        expand="intermediate.dense",
        activation="intermediate.intermediate_act_fn",
        contract="output.dense",
        output_dropout="output.dropout",
        norm2="output.LayerNorm",
    ),
    head_size="attention_head_size",
    token_head_class="BertLMPredictionHead",
    token_head=Layout(
        {"transform": "BertPredictionHeadTransform"},
        dense="transform.dense",
        activation="transform.transform_act_fn",
        norm="transform.LayerNorm",
        decoder="decoder",
    ),
    pooling_head_classes=(
        "BertForSequenceClassification",
        "BertForMultipleChoice",
        "BertForNextSentencePrediction",
    ),
    pooling_head=Layout({"bert": "BertModel", "bert.pooler": "BertPooler"}, encoder="bert.encoder"),
    known_parameters=frozenset(
        {
            "self",
            "hidden_states",
            "input_tensor",
            "attention_mask",
            "encoder_hidden_states",
            "encoder_attention_mask",
            "past_key_values",
            "cache",
            "use_cache",
            "kwargs",
        }
    ),
)
