"""T5, with a plain feed-forward or Flan-T5's gated one. One class serves encoder and decoder."""

from fusedformer.models.families.clamps import clamp_overflow
from fusedformer.models.families.schema import (
    Attention,
    Family,
    FeedForward,
    Generator,
    Layer,
    Stack,
)


def _attention(sublayer: str, cls: str, name: str) -> Attention:
    path = f"{sublayer}.{name}"
    return Attention(
        bypassed={sublayer: cls, path: "T5Attention"},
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

T5 = Family(
    "T5",
    "t5",
    {
        "T5Block": Layer(
            _attention("layer.0", "T5LayerSelfAttention", "SelfAttention"),
            FeedForward(
                bypassed={_LAST: "T5LayerFF", _DENSE: "T5DenseActDense|T5DenseGatedActDense"},
                norm=f"{_LAST}.layer_norm",
                expand=f"{_DENSE}.wi|wi_0",
                activation=f"{_DENSE}.act",
                up=f"{_DENSE}.wi_1?",
                hidden_dropout=f"{_DENSE}.dropout",
                contract=f"{_DENSE}.wo",
                dropout=f"{_LAST}.dropout",
            ),
            _attention("layer.1", "T5LayerCrossAttention", "EncDecAttention"),
            norm_first=True,
            also_returns=("position_bias", "encoder_decoder_position_bias"),
            clamp=clamp_overflow,
            clamps_sublayers=True,
            casts_hidden=True,
            finite_mask=True,
        ),
        "T5Stack": Stack("block", ("final_layer_norm", "dropout")),
        "T5ForConditionalGeneration": Generator({"decoder": "T5Stack"}, "encoder", "decoder"),
    },
    projections={"T5ForConditionalGeneration": ("lm_head",)},
    bases={"T5EncoderModel": "encoder"},
)
