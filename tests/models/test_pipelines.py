"""`fuse` takes a pipeline, which then skips the padding that it discards."""

import copy
import pickle

import pytest
import torch
import transformers

import fusedformer as ff
from conformance import kernel_calls
from tiny_models import layers_run, pair

TEXTS = ["the old [MASK] by the river still turns", "[MASK]", "the river [MASK]"]
REAL, PADDED = 18, 30
TAGGER = "token-classification", "BertForTokenClassification"


def pipelines(task, head):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *sorted(set(" ".join(TEXTS).split()))]
    tokenizer = transformers.BertTokenizer(
        vocab={word: index for index, word in enumerate(words)},
        model_input_names=["input_ids", "attention_mask"],
    )
    model = pair(head)[1]
    fused, stock = (
        transformers.pipeline(task, copy.deepcopy(model), tokenizer=tokenizer, device="cpu")
        for _ in range(2)
    )
    assert ff.fuse(fused) is fused
    return fused, stock


def approximately(result):
    if isinstance(result, list):
        return list(map(approximately, result))
    return result | {"score": pytest.approx(result["score"], abs=1e-5)}


def tokens_computed(fused, stock):
    with kernel_calls() as calls:
        found = fused(TEXTS, batch_size=3)
    assert found == approximately(stock(TEXTS, batch_size=3))
    return layers_run(calls)[0]


@pytest.mark.parametrize(
    ("task", "head"),
    [
        TAGGER,
        ("token-classification", "ModernBertForTokenClassification"),
        ("token-classification", "DebertaV2ForTokenClassification"),
        ("fill-mask", "RobertaForMaskedLM"),
        ("text-classification", "DistilBertForSequenceClassification"),
    ],
)
def test_padding_is_skipped(task, head):
    assert tokens_computed(*pipelines(task, head)) == REAL


def test_explain_copies_and_unfuse():
    fused, stock = pipelines(*TAGGER)
    assert "padding is skipped in the pipeline" in ff.explain(fused)
    assert tokens_computed(pickle.loads(pickle.dumps(fused)), stock) == REAL
    assert type(ff.unfuse(fused)) is type(stock)
    with kernel_calls() as calls:
        fused(TEXTS)
    assert not calls


def test_a_hook_or_a_patch_gets_every_position(monkeypatch):
    fused, stock = pipelines(*TAGGER)
    with fused.model.classifier.register_forward_hook(lambda *_: None):
        assert tokens_computed(fused, stock) == PADDED
    original = type(stock).postprocess
    monkeypatch.setattr(type(stock), "postprocess", lambda *args, **kw: original(*args, **kw))
    assert tokens_computed(fused, stock) == PADDED


def test_the_model_and_the_forward_of_a_fused_pipeline_give_every_position():
    both = pipelines(*TAGGER)
    inputs = dict(both[0].tokenizer(TEXTS, padding=True, return_tensors="pt"))
    torch.testing.assert_close(*(x.model(**inputs).logits for x in both))
    extras = {"special_tokens_mask": None, "sentence": "", "is_last": True}
    torch.testing.assert_close(*(x.forward(inputs | extras)["logits"] for x in both))
