"""Ordinary calls of BERT-like models, which leave out the code around the layers."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

import fusedformer as ff
from conformance import conform_modules
from fusedformer.models.queries import BoundModel
from tiny_bert import MASKS, batch
from tiny_models import pair, tensors

FAMILIES = [
    "Bert",
    "Roberta",
    "XLMRoberta",
    "Camembert",
    "Electra",
    "Albert",
    "DistilBert",
    "MPNet",
]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def compare(fused, stock, **inputs):
    """Returns whether the call was taken for an ordinary one."""
    with patch.object(BoundModel, "run", autospec=True, side_effect=BoundModel.run) as run:
        found, expected = fused(**inputs), stock(**inputs)
    assert type(found) is type(expected)
    assert isinstance(found, tuple) or list(found) == list(expected)
    conform_modules(fused, stock, lambda model, _: tensors(model(**inputs)))
    return run.called


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_mask_and_token_type(family, attention):
    fused, stock = pair(f"{family}Model", attn_implementation=attention)
    for kind in MASKS:
        inputs = batch(kind)
        # RoBERTa's positions skip these.
        inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, stock.config.pad_token_id)
        assert compare(fused, stock, **inputs)
    assert compare(fused, stock, input_ids=inputs["input_ids"].int())
    assert compare(fused, stock, **batch(), token_type_ids=batch("left")["attention_mask"])


@pytest.mark.parametrize("family", FAMILIES)
def test_under_a_classifier(family):
    assert compare(*pair(f"{family}ForSequenceClassification"), **batch())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hook_on_any_module_runs_as_often(family):
    fused, stock = pair(f"{family}Model")
    for name, _ in stock.named_modules():
        calls = []
        for model in (fused, stock):
            with model.get_submodule(name).register_forward_hook(
                lambda *_, calls=calls, model=model: calls.append(model)
            ):
                model(**batch())
        assert calls.count(fused) == calls.count(stock), name
    assert compare(fused, stock, **batch())


def negate(module, name):
    setattr(module, name, nn.Parameter(-getattr(module, name)))


TABLE = torch.ones(60, 32).tril()
# name -> the change, and whether the call stays ordinary
CHANGES = {
    "no pooler": (lambda m: setattr(m, "pooler", None), True),
    "positions": (lambda m: m.embeddings.position_ids.copy_(torch.arange(512) // 2), True),
    "default types": (lambda m: m.embeddings.token_type_ids.fill_(1), True),
    "table": (lambda m: negate(m.embeddings.word_embeddings, "weight"), True),
    "vocabulary": (
        lambda m: m.set_input_embeddings(nn.Embedding.from_pretrained(TABLE).eval()),
        True,
    ),
    "max_norm": (lambda m: setattr(m.embeddings.word_embeddings, "max_norm", 0.1), False),
    "activation": (lambda m: setattr(m.pooler, "activation", nn.ReLU().eval()), False),
    "dropout": (lambda m: setattr(m.embeddings.dropout.train(), "p", 1.0), False),
    "no default types": (lambda m: delattr(m.embeddings, "token_type_ids"), True),
    "causal": (lambda m: setattr(m.config, "is_causal", True), False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call(change):
    models, (apply, is_ordinary) = pair("BertModel"), CHANGES[change]
    assert compare(*models, **batch())
    for model in models:
        apply(model)
    assert compare(*models, **batch()) == is_ordinary


@pytest.mark.parametrize("option", ["output_hidden_states", "output_attentions", "return_dict"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_that_asks_for_other_outputs(family, option):
    models = pair(f"{family}Model", attn_implementation="eager")
    assert compare(*models, **batch())
    for model in models:
        setattr(model.config, option, not getattr(model.config, option))
    assert not compare(*models, **batch())


@pytest.mark.parametrize(
    ("options", "is_ordinary"),
    [
        ({"return_dict": True, "output_hidden_states": False, "position_ids": None}, True),
        ({"return_dict": False}, False),
        ({"output_hidden_states": 0}, False),
        ({"position_ids": torch.arange(6).flip(0)[None]}, False),
        ({"token_type_ids": torch.ones(1, 6).long()}, False),
    ],
)
def test_other_arguments(options, is_ordinary):
    assert compare(*pair("BertModel"), **batch("none"), **options) == is_ordinary


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
@pytest.mark.parametrize(
    "ids",
    [torch.tensor([[3, 9999]]), torch.full((1, 600), 3), torch.ones(1, 3)],
    ids=["id", "length", "dtype"],
)
def test_bad_ids_raise_as_they_do_unfused(family, ids):
    fused, stock = pair(f"{family}Model")
    with pytest.raises((IndexError, RuntimeError)) as expected:
        stock(ids)
    with pytest.raises(expected.type):
        fused(ids)


def test_quantised():
    model = ff.quantize(pair("BertModel")[0])
    with patch.object(BoundModel, "run", autospec=True, side_effect=BoundModel.run) as run:
        found, expected = model(**batch()), model(**batch(), return_dict=False)
    assert run.call_count == 1
    torch.testing.assert_close(found.to_tuple(), expected, rtol=0.05, atol=0.05)
