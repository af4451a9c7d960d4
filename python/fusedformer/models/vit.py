from fusedformer.models.family import Family, Layer, PoolingHead, Stack
from fusedformer.models.layout import Layout

VIT = Family(
    "ViT",
    "vit",
    {
        "ViTLayer": Layer(
            Layout(
                {"attention": "ViTAttention"},
                norm="layernorm_before",
                module="attention",
                query="attention.q_proj",
                key="attention.k_proj",
                value="attention.v_proj",
                head_size="attention.head_dim",
                scale="attention.scaling",
                weights_dropout="attention.attention_dropout",
                output="attention.o_proj",
                dropout="dropout",
            ),
            Layout(
                {"mlp": "ViTMLP"},
                norm="layernorm_after",
                expand="mlp.fc1",
                activation="mlp.activation_fn",
                contract="mlp.fc2",
                dropout="dropout",
            ),
            norm_first=True,
        ),
        "ViTModel": Stack(Layout({}, layers="layers", norm="layernorm"), has_padding=False),
        "ViTForImageClassification": PoolingHead(Layout({}, stack="vit")),
    },
)
