"""A fused BERT returns what it returned before, whatever the head, mask and options."""

import pytest
import torch

import fusedformer as ff
from conformance import conform_modules, kernel_calls
from tiny_bert import MASKS, batch, pair, tokens_computed

POOLING_HEADS = ["BertForSequenceClassification", "BertForNextSentencePrediction"]
TOKEN_HEADS = [
    "BertModel",
    "BertForMaskedLM",
    "BertForPreTraining",
    "BertForTokenClassification",
    "BertForQuestionAnswering",
]


def check(fused, stock, inputs, select=lambda out: out.to_tuple()):
    conform_modules(fused, stock, lambda model, _: select(model(**inputs)))
    with torch.no_grad():
        conform_modules(fused, stock, lambda model, _: select(model(**inputs)))


@pytest.mark.parametrize("head", POOLING_HEADS + TOKEN_HEADS)
@pytest.mark.parametrize("kind", MASKS)
def test_by_default_no_visible_value_changes(head, kind, no_reference):
    fused, stock = pair(head)
    inputs = batch(kind)
    with kernel_calls() as calls:
        fused(**inputs)
    kept = inputs["attention_mask"].index_fill(1, torch.tensor([0]), 1).sum()
    assert tokens_computed(calls) == (kept if head in POOLING_HEADS else 18)
    check(fused, stock, inputs)


@pytest.mark.parametrize("head", ["BertForSequenceClassification", "BertModel"])
def test_every_backend_and_dtype(device, dtype, head):
    fused, stock = pair(head)
    inputs = {name: x.to(device) for name, x in batch("left").items()}
    check(fused.to(device, dtype), stock.to(device, dtype), inputs)


def test_multiple_choice():
    check(*pair("BertForMultipleChoice"), {name: x[None] for name, x in batch("left").items()})


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("hidden_states", [False, True])
def test_skip_padding_keeps_real_and_pooled_tokens_and_zeros_the_rest(kind, hidden_states):
    fused, stock = pair(skip_padding=True)
    inputs = batch(kind) | {"output_hidden_states": hidden_states}
    kept = inputs["attention_mask"].index_fill(1, torch.tensor([0]), 1).bool()

    def states(out):
        return [out.last_hidden_state, *(out.hidden_states or ())]

    with kernel_calls() as calls:
        out = fused(**inputs)
    assert tokens_computed(calls) == kept.sum()
    assert all(x.shape[:2] == kept.shape and not x[~kept].any() for x in states(out))
    check(fused, stock, inputs, lambda out: [out.pooler_output, *(x[kept] for x in states(out))])


@pytest.mark.parametrize(
    "call",
    [
        lambda model, inputs: model.bert(**inputs).last_hidden_state,
        lambda model, inputs: model(**inputs, output_hidden_states=True).hidden_states,
    ],
)
def test_a_classifier_computes_padding_whenever_it_can_be_seen(call):
    conform_modules(*pair("BertForSequenceClassification"), lambda model, _: call(model, batch()))


def test_skip_padding_false_and_the_last_layers_single_query():
    fused, _ = pair("BertForSequenceClassification")
    with kernel_calls() as calls:
        fused(**batch())
    assert [shape[1] for name, shape in calls if name == "feed_forward"] == [12, 12, 3]
    with kernel_calls() as calls:
        ff.fuse(fused, skip_padding=False)(**batch())
    assert [shape[:2] for name, shape in calls if name == "feed_forward"] == [(3, 6)] * 3


def test_asking_for_hidden_states_once_does_not_unfuse():
    fused, _ = pair("BertForSequenceClassification")
    fused(**batch(), output_hidden_states=True)
    with kernel_calls() as calls:
        fused(**batch())
    assert tokens_computed(calls) == 12


@pytest.mark.parametrize("kind", ["right", "left", "empty sample"])
@pytest.mark.parametrize("head", ["BertForSequenceClassification", "BertModel"])
def test_eager_attention(head, kind):
    fused, stock = pair(head, attn_implementation="eager")
    check(fused, stock, batch(kind))
    check(
        fused,
        stock,
        batch(kind) | {"output_attentions": True},
        lambda out: [out[0], *out.attentions],
    )


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_that_is_not_pure_padding_is_not_packed(additive):
    fused, stock = pair("BertForSequenceClassification")
    mask = torch.randn(3, 1, 1, 6).expand(3, 1, 6, 6) if additive else torch.rand(3, 1, 6, 6) > 0.3

    def run(model, convert):
        return model(batch()["input_ids"], convert(mask) if additive else mask).logits

    conform_modules(fused, stock, run)


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_act": name}
        for name in ("relu", "gelu_new", "gelu_pytorch_tanh", "silu", "mish", "quick_gelu")
    ]
    + [
        {"layer_norm_eps": 0.3},
        {"chunk_size_feed_forward": 2},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 0},
    ],
)
def test_configs(config):
    check(*pair("BertForSequenceClassification", **config), batch())


@pytest.mark.parametrize("name", ["hidden_dropout_prob", "attention_probs_dropout_prob"])
def test_each_dropout_is_in_its_place(name):
    fused, stock = pair(**{name: 1.0})
    for model in (fused, stock):
        model.encoder.train()
    check(fused, stock, batch())


def test_a_layer_used_twice():
    fused, stock = pair("BertForSequenceClassification")
    for model in (fused, stock):
        model.bert.encoder.layer[2] = model.bert.encoder.layer[0]
    check(fused, stock, batch())


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}])
@pytest.mark.parametrize("skip_padding", [None, True])
def test_a_decoder_generates_the_same_tokens(options, skip_padding):
    models = pair("BertLMHeadModel", skip_padding, is_decoder=True)
    assert torch.equal(
        *(model.generate(**batch("left"), max_new_tokens=6, **options) for model in models)
    )
    assert "layer.* (3): fused" in ff.explain(models[0])


def test_cross_attention():
    memory = torch.randn(3, 4, 32)
    conform_modules(
        *pair(is_decoder=True, add_cross_attention=True),
        lambda model, convert: model(**batch(), encoder_hidden_states=convert(memory))[0],
    )


@pytest.mark.parametrize("head", ["BertForSequenceClassification", "BertModel"])
def test_autocast(head):
    conform_modules(
        *pair(head), torch.autocast("cpu", torch.bfloat16)(lambda model, _: model(**batch())[0])
    )


@pytest.mark.parametrize("skip_padding", [None, True])
def test_compile_and_export_follow_any_mask(skip_padding):
    fused, _ = pair(
        "BertForSequenceClassification" if skip_padding is None else "BertModel", skip_padding
    )
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    exported = torch.export.export(fused, (), batch()).module()
    for kind in ("right", "left"):
        for model in (compiled, exported):
            torch.testing.assert_close(model(**batch(kind))[0], fused(**batch(kind))[0])


def test_torch_func_gives_per_sample_gradients():
    fused, stock = pair("BertForSequenceClassification", attn_implementation="eager")

    def per_sample(model):
        def loss(weights, ids):
            return torch.func.functional_call(model, weights, ids[None]).logits.sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(
            dict(model.named_parameters()), batch()["input_ids"]
        )

    torch.testing.assert_close(per_sample(fused), per_sample(stock), rtol=1e-4, atol=1e-4)
