"""CLIP and SigLIP. Each tower returns all its tokens, so by default none is skipped."""

from typing import Any

from fusedformer.models.families.schema import Attention, Family, FeedForward, Layer, Stack


def _family(name: str, prefix: str, is_causal: bool) -> Family:
    classes: dict[str, Any] = {
        "EncoderLayer": Layer(
            Attention(
                bypassed={"self_attn": f"{prefix}Attention"},
                norm="layer_norm1",
                module="self_attn",
                projections=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                head_size="self_attn.head_dim",
                scale="self_attn.scale",
                weights_dropout="self_attn.dropout",
                output="self_attn.out_proj",
            ),
            FeedForward(
                bypassed={"mlp": f"{prefix}MLP"},
                norm="layer_norm2",
                expand="mlp.fc1",
                activation="mlp.activation_fn",
                contract="mlp.fc2",
            ),
            norm_first=True,
            takes_is_causal=is_causal,
        ),
        "TextModel": Stack("encoder.layers", ("final_layer_norm",), keeps_last=not is_causal),
        "VisionModel": Stack("encoder.layers", has_padding=False),
    }
    return Family(name, prefix.lower(), {prefix + cls: x for cls, x in classes.items()})


CLIP = _family("CLIP", "CLIP", is_causal=True)
SIGLIP = _family("SigLIP", "Siglip", is_causal=False)
