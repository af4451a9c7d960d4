import copy

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from tiny_bert import tokens_computed

import fusedformer as ff
from conformance import conform_modules, kernel_calls

pytestmark = [pytest.mark.pretrained, pytest.mark.usefixtures("no_reference")]

NAME = "google-bert/bert-base-uncased"
TEXTS = [
    "Short.",
    "The capital of France is [MASK].",
    "A rather longer sentence, so that the other two need padding.",
]


@pytest.mark.parametrize("skip_padding", [None, True])
@torch.no_grad()
def test_bert_base_gives_the_same_hidden_states(skip_padding):
    stock = transformers.AutoModel.from_pretrained(NAME)
    inputs = transformers.AutoTokenizer.from_pretrained(NAME)(
        TEXTS, padding=True, return_tensors="pt"
    )
    shown = inputs["attention_mask"].bool() | (skip_padding is None)
    fused = ff.fuse(copy.deepcopy(stock), skip_padding=skip_padding)
    conform_modules(fused, stock, lambda model, _: model(**inputs).last_hidden_state[shown])


def test_a_pipeline_fills_the_mask():
    fill = transformers.pipeline("fill-mask", NAME, device="cpu")
    ff.fuse(fill.model)
    with kernel_calls() as calls:
        assert fill(TEXTS[1])[0]["token_str"] == "paris"
    assert [name for name, _ in calls].count("encoder_layer") == 12


def test_a_reranker_skips_padding_and_gives_the_same_scores():
    reranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    pairs = [("What is the capital of France?", text) for text in TEXTS]
    expected = reranker.predict(pairs, convert_to_tensor=True)
    with kernel_calls() as calls:
        scores = ff.fuse(reranker).predict(pairs, convert_to_tensor=True)
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-5)
    assert tokens_computed(calls) == sum(
        len(reranker.tokenizer(*pair)["input_ids"]) for pair in pairs
    )
