from fusedformer.models.families.schema import (
    Attention,
    Family,
    FeedForward,
    Layer,
    PoolingHead,
    Stack,
)

VIT = Family(
    "ViT",
    "vit",
    {
        "ViTLayer": Layer(
            Attention(
                bypassed={"attention": "ViTAttention"},
                norm="layernorm_before",
                module="attention",
                projections=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
                head_size="attention.head_dim",
                scale="attention.scaling",
                weights_dropout="attention.attention_dropout",
                output="attention.o_proj",
                dropout="dropout",
            ),
            FeedForward(
                bypassed={"mlp": "ViTMLP"},
                norm="layernorm_after",
                expand="mlp.fc1",
                activation="mlp.activation_fn",
                contract="mlp.fc2",
                dropout="dropout",
            ),
            norm_first=True,
        ),
        "ViTModel": Stack("layers", ("layernorm",), has_padding=False),
        "ViTForImageClassification": PoolingHead({}, "vit"),
    },
)
