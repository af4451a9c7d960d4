from fusedformer.models.families.schema import (
    Attention,
    Family,
    FeedForward,
    Generator,
    Layer,
    Stack,
)


def _attention(path: str, norm: str, *projections: str) -> Attention:
    return Attention(
        bypassed={path: "GPT2Attention"},
        norm=norm,
        module=path,
        projections=tuple(f"{path}.{name}" for name in projections),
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
            _attention("attn", "ln_1", "c_attn"),
            FeedForward(
                bypassed={"mlp": "GPT2MLP"},
                norm="ln_2",
                expand="mlp.c_fc",
                activation="mlp.act",
                contract="mlp.c_proj",
                dropout="mlp.dropout",
            ),
            _attention("crossattention", "ln_cross_attn", "q_attn", "c_attn"),
            norm_first=True,
        ),
        "GPT2Model": Stack("h", ("ln_f",)),
        "GPT2LMHeadModel": Generator(
            decoder="transformer",
            norm="transformer.ln_f",
            output_class="CausalLMOutputWithCrossAttentions",
            embed=lambda stack, ids, positions, _: stack.drop(
                stack.wte(ids) + stack.wpe(positions)
            ),
        ),
    },
)
