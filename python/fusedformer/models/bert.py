from fusedformer.models.family import Family, LayerParts, TokenHeadParts

BERT = Family(
    name="BERT",
    module="transformers.models.bert.modeling_bert",
    encoder="BertEncoder",
    layers="layer",
    layer="BertLayer",
    layer_parts=LayerParts(
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        attention_output="attention.output.dense",
        attention_output_dropout="attention.output.dropout",
        attention_norm="attention.output.LayerNorm",
        expand="intermediate.dense",
        activation="intermediate.intermediate_act_fn",
        contract="output.dense",
        output_dropout="output.dropout",
        output_norm="output.LayerNorm",
    ),
    containers={
        "attention": "BertAttention",
        "attention.self": "BertSelfAttention",
        "attention.output": "BertSelfOutput",
        "intermediate": "BertIntermediate",
        "output": "BertOutput",
    },
    attention="attention.self",
    head_size="attention_head_size",
    known_parameters=frozenset(
        ["self", "hidden_states", "input_tensor", "attention_mask", "encoder_hidden_states", "encoder_attention_mask", "past_key_values", "cache", "use_cache", "kwargs"]
    ),
    token_head="BertLMPredictionHead",
    token_head_parts=TokenHeadParts(
        dense="transform.dense",
        activation="transform.transform_act_fn",
        norm="transform.LayerNorm",
        decoder="decoder",
    ),
    token_head_containers={"transform": "BertPredictionHeadTransform"},
    pooling_heads=(
        "BertForSequenceClassification",
        "BertForMultipleChoice",
        "BertForNextSentencePrediction",
    ),
    pooling_containers={"bert": "BertModel", "bert.pooler": "BertPooler"},
    encoder_in_head="bert.encoder",
)
