"""T5, with a plain feed-forward or Flan-T5's gated one. One class serves encoder and decoder."""

from fusedformer.models.clamps import clamp_overflow
from fusedformer.models.family import Family, Generator, Layer, Stack
from fusedformer.models.layout import Layout


def _attention(sublayer: str, cls: str, name: str) -> Layout:
    path = f"{sublayer}.{name}"
    return Layout(
        {sublayer: cls, path: "T5Attention"},
        norm=f"{sublayer}.layer_norm",
        module=path,
        query=f"{path}.q",
        key=f"{path}.k",
        value=f"{path}.v",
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
            Layout(
                {_LAST: "T5LayerFF", _DENSE: "T5DenseActDense|T5DenseGatedActDense"},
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
        "T5Stack": Stack(Layout({}, layers="block", norm="final_layer_norm", dropout="dropout")),
        "T5ForConditionalGeneration": Generator(
            Layout({"decoder": "T5Stack"}, stack="encoder", decoder="decoder")
        ),
    },
    projections={"T5ForConditionalGeneration": ("lm_head",)},
    bases={"T5EncoderModel": Layout({}, stack="encoder")},
)
