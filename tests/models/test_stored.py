"""Pickles that earlier releases wrote. Each holds a model, a call and what that call returned."""

import gzip
import pickle
from pathlib import Path

import pytest
import torch

import fusedformer as ff
from conformance import assert_same_but_for_a_step, kernel_calls
from tiny_bert import tokens_computed

# Written by 0.2.0, with torch 2.14, transformers 5.27 and sentence-transformers 6.3.
FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"
# Quantised models, written with the same versions.
FORMAT_2 = FORMAT_1.with_name("format-2")
# The tokens that the first kernel was given.
TOKENS = {
    "bert-classifier": 12,
    "bert-masked-lm": 12,
    "converted-encoder": 10,
    "gpt2": 18,
    "nn-blocks": 15,
    "nn-transformer": 10,
    "sentence-encoder": 18,
    "t5": 12,
}


def load(name, folder=FORMAT_1):
    return pickle.loads(gzip.decompress((folder / f"{name}.pickle.gz").read_bytes()))


@torch.no_grad()
def repeat_call(model, stored):
    out = getattr(model, stored["method"])(*stored["args"], **stored["kwargs"])
    return out if torch.is_tensor(out) else out[0]


@pytest.mark.parametrize("name", TOKENS)
def test_a_stored_model_is_fused_and_gives_what_it_gave(name):
    stored = load(name)
    for model in (stored["model"], pickle.loads(pickle.dumps(stored["model"]))):
        with kernel_calls() as calls:
            torch.testing.assert_close(repeat_call(model, stored), stored["expected"])
        assert tokens_computed(calls) == TOKENS[name]


@pytest.mark.parametrize("name", ["bert-classifier", "gpt2", "sentence-encoder", "t5"])
def test_a_stored_model_can_be_unfused(name):
    stored = load(name)
    with kernel_calls() as calls:
        out = repeat_call(ff.unfuse(stored["model"]), stored)
    torch.testing.assert_close(out, stored["expected"])
    assert not calls


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "sequential"])
def test_a_stored_quantised_model_gives_what_it_gave_and_refuses_what_it_refused(name):
    stored = load(name, FORMAT_2)
    with kernel_calls() as calls:
        assert_same_but_for_a_step(repeat_call(stored["model"], stored), stored["expected"])
    assert {"layer", "int8_linear"} & dict(calls).keys()
    for refused in (stored["model"].train, stored["model"].state_dict):
        with pytest.raises(RuntimeError, match="quantize"):
            refused()
