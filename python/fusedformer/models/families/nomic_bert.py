"""NomicBERT and GTE: Llama's attention and feed-forward, in BERT's order."""

from dataclasses import replace
from typing import Any

from fusedformer.models.families import llama
from fusedformer.models.families.schema import Family, Layer, PoolingHead, RotaryStack


def _family(name: str, folder: str, prefix: str) -> Family:
    classes: dict[str, Any] = {
        "Layer": Layer(
            replace(
                llama.attention(prefix),
                norm="post_attention_layernorm",
                dropout="post_attention_dropout",
            ),
            replace(
                llama.feed_forward(prefix),
                norm="post_mlp_layernorm",
                dropout="post_mlp_dropout",
                hidden_dropout="mlp.dropout?",
            ),
        ),
        "Model": RotaryStack(
            llama.configured_layers, keeps_first=True, readers={"pooler?": f"{prefix}Pooler"}
        ),
        "ForSequenceClassification": PoolingHead({}, folder),
    }
    named = {prefix + cls: description for cls, description in classes.items()}
    return Family(name, folder, named, {f"{prefix}Model": ""}, llama.PARAMETERS)


NOMIC_BERT = _family("NomicBERT", "nomic_bert", "NomicBert")
GTE = _family("GTE", "gte", "Gte")
