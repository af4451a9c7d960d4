"""DINOv2. Older versions of transformers nest its attention, and stack the gate's weights."""

from fusedformer.models.families.schema import Attention, Encoder, Family, FeedForward, Layer

_OWN = "attention.attention?"

DINOV2 = Family(
    "DINOv2",
    "dinov2",
    {
        "Dinov2Layer": Layer(
            Attention(
                bypassed={
                    "attention": "Dinov2Attention",
                    _OWN: "Dinov2SelfAttention",
                    "attention.output?": "Dinov2SelfOutput",
                },
                norm="norm1",
                module=f"{_OWN}.",
                projections=(f"{_OWN}.q_proj|query", f"{_OWN}.k_proj|key", f"{_OWN}.v_proj|value"),
                head_size=f"{_OWN}.head_dim|attention_head_size",
                scale=f"{_OWN}.scaling",
                weights_dropout=f"{_OWN}.attention_dropout|dropout_prob",
                output="attention.output?.o_proj|dense",
                dropout="attention.output.dropout?",
                layer_scale="layer_scale1",
                drop_path="drop_path",
            ),
            FeedForward(
                bypassed={"mlp": "Dinov2MLP|Dinov2SwiGLUFFN"},
                norm="norm2",
                expand="mlp.fc1|gate_proj|weights_in",
                stacked="mlp.weights_in?",
                activation="mlp.activation_fn|act_fn|activation?",
                up="mlp.up_proj?",
                contract="mlp.fc2|down_proj|weights_out",
                layer_scale="layer_scale2",
                drop_path="drop_path",
            ),
            norm_first=True,
        ),
        "Dinov2Encoder": Encoder("layer", has_padding=False),
    },
    parameters=("hidden_state", "x"),
)
