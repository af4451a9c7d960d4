"""T5, with a plain feed-forward or Flan-T5's gated one. One class serves encoder and decoder."""

from typing import Any

from torch import Tensor

from fusedformer.models.families.clamps import clamp_overflow
from fusedformer.models.families.schema import (
    Attention,
    Family,
    FeedForward,
    Generator,
    Layer,
    Stack,
)


def _attention(prefix: str, sublayer: str, cls: str, name: str) -> Attention:
    path = f"{sublayer}.{name}"
    return Attention(
        bypassed={sublayer: prefix + cls, path: f"{prefix}Attention"},
        norm=f"{sublayer}.layer_norm",
        module=path,
        projections=(f"{path}.q", f"{path}.k", f"{path}.v"),
        head_size=f"{path}.key_value_proj_dim",
        scale=f"{path}.scaling",
        bias_table=f"{path}.relative_attention_bias?",
        weights_dropout=f"{path}.dropout",
        output=f"{path}.o",
        dropout=f"{sublayer}.dropout",
    )


_LAST = "layer.2|1"
_DENSE = f"{_LAST}.DenseReluDense"


def _scaled(model: Any, logits: Tensor) -> Tensor:
    return logits * model.model_dim**-0.5 if model.config.scale_decoder_outputs else logits


def _family(name: str, folder: str, prefix: str) -> Family:
    return Family(
        name,
        folder,
        {
            f"{prefix}Block": Layer(
                _attention(prefix, "layer.0", "LayerSelfAttention", "SelfAttention"),
                FeedForward(
                    bypassed={
                        _LAST: f"{prefix}LayerFF",
                        _DENSE: f"{prefix}DenseActDense|{prefix}DenseGatedActDense",
                    },
                    norm=f"{_LAST}.layer_norm",
                    expand=f"{_DENSE}.wi|wi_0",
                    activation=f"{_DENSE}.act",
                    up=f"{_DENSE}.wi_1?",
                    hidden_dropout=f"{_DENSE}.dropout",
                    contract=f"{_DENSE}.wo",
                    dropout=f"{_LAST}.dropout",
                ),
                _attention(prefix, "layer.1", "LayerCrossAttention", "EncDecAttention"),
                norm_first=True,
                also_returns=("position_bias", "encoder_decoder_position_bias"),
                clamp=clamp_overflow,
                clamps_sublayers=True,
                casts_hidden=True,
                finite_mask=True,
            ),
            f"{prefix}Stack": Stack("block", ("final_layer_norm", "dropout")),
            f"{prefix}ForConditionalGeneration": Generator(
                decoder="decoder",
                norm="decoder.final_layer_norm",
                between={"decoder": f"{prefix}Stack"},
                has_encoder=True,
                source="encoder",
                output_class="Seq2SeqLMOutput",
                embed=lambda stack, ids, *_: stack.embed_tokens(ids),
                finish=_scaled if prefix == "T5" else lambda model, logits: logits,
            ),
        },
        bases={f"{prefix}EncoderModel": "encoder"},
    )


T5 = _family("T5", "t5", "T5")
MT5 = _family("mT5", "mt5", "MT5")
