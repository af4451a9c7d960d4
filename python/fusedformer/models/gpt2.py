from fusedformer.models.family import Family, Layer, Stack
from fusedformer.models.layout import Layout


def _attention(path: str, norm: str) -> Layout:
    return Layout(
        {path: "GPT2Attention"},
        norm=norm,
        module=path,
        query=f"{path}.q_attn?",
        stacked=f"{path}.c_attn",
        head_size=f"{path}.head_dim",
        scale=f"{path}.scaling",
        weights_dropout=f"{path}.attn_dropout.p",
        output=f"{path}.c_proj",
        dropout=f"{path}.resid_dropout",
    )


GPT2 = Family(
    "GPT-2",
    "gpt2",
    {
        "GPT2Block": Layer(
            _attention("attn", "ln_1"),
            Layout(
                {"mlp": "GPT2MLP"},
                norm="ln_2",
                expand="mlp.c_fc",
                activation="mlp.act",
                contract="mlp.c_proj",
                dropout="mlp.dropout",
            ),
            _attention("crossattention", "ln_cross_attn"),
            norm_first=True,
        ),
        "GPT2Model": Stack(Layout({}, layers="h", norm="ln_f")),
    },
    projections={"GPT2LMHeadModel": ("lm_head",), "GPT2DoubleHeadsModel": ("lm_head",)},
)
