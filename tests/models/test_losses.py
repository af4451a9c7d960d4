"""A language model's loss, fused, with and without its logits."""

import copy
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedformer as ff
from conformance import conform_modules, kernel_calls
from tiny_models import HEADS, inputs_for, pair, tokens_in_layers

LANGUAGE_MODELS = [
    x for x in HEADS if re.search("(MaskedLM|CausalLM|LMHeadModel|Generation|MTModel)$", x)
    if not x.startswith("Wav2Vec2")
]  # fmt: skip
KINDS = ["LlamaForCausalLM", "BertForMaskedLM", "BartForConditionalGeneration"]


def training_pair(head, skip_logits, **options):
    fused, stock = pair(head, **options)
    # Only the model itself, so that no dropout is on.
    fused.training = stock.training = True
    return ff.fuse(fused, skip_logits=skip_logits), stock


def labelled(model, kind="right", convert=lambda x: x):
    inputs = inputs_for(model, kind, convert)
    labels = inputs.pop("decoder_input_ids", None)
    if labels is None:
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    labels[:, -1] = labels[0, 1] = -100
    return inputs | {"labels": labels}


def losses_in(calls):
    return [shape for name, shape in calls if name == "cross_entropy"]


@pytest.mark.parametrize("skip_logits", [False, True])
@pytest.mark.parametrize("head", LANGUAGE_MODELS)
def test_the_same_loss_and_gradients(head, skip_logits):
    def run(model, convert):
        out = model(**labelled(model, "right", convert))
        if model is fused:
            assert type(out.logits) is (type(None) if skip_logits else torch.Tensor)
        return out.loss if skip_logits else (out.loss, out.logits)

    fused, stock = training_pair(head, skip_logits)
    with kernel_calls() as calls:
        conform_modules(fused, stock, run)
    ((rows, _),) = set(losses_in(calls))
    assert (rows < 12) if skip_logits else (rows >= 12)


@pytest.mark.parametrize("skip_logits", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": torch.arange(18).view(3, 6)},
        {"ignore_index": 0, "labels": torch.arange(18).view(3, 6) % 4},
    ],
)
def test_transformers_options(options, skip_logits):
    fused, stock = training_pair("LlamaForCausalLM", skip_logits, tie_word_embeddings=True)
    conform_modules(fused, stock, lambda model, _: model(**labelled(model) | options).loss)


def test_a_loss_modules_own_settings():
    fused, stock = training_pair("DistilBertForMaskedLM", True)
    for options in ({"label_smoothing": 0.2, "reduction": "none"}, {"weight": torch.rand(50)}):
        fused.mlm_loss_fct, stock.mlm_loss_fct = (nn.CrossEntropyLoss(**options) for _ in "ab")
        conform_modules(fused, stock, lambda model, _: model(**labelled(model)).loss)


@pytest.mark.parametrize("head", KINDS)
@pytest.mark.parametrize("skip_logits", [False, True])
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_half_precision(head, skip_logits, precision):
    def run(model, _):
        is_cast = precision == "autocast" and model.dtype is torch.float32
        with torch.autocast("cpu", torch.bfloat16, is_cast):
            return model(**labelled(model)).loss

    models = training_pair(head, skip_logits)
    found, expected = (run(x.bfloat16() if precision == "bfloat16" else x, None) for x in models)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("head", KINDS)
def test_returned_logits_carry_the_losss_gradient_and_may_be_changed(head):
    def run(model):
        out = model(**labelled(model))
        (grad,) = torch.autograd.grad(out.loss, out.logits, retain_graph=True)
        out.logits.mul_(0)
        out.loss.backward()
        return grad, model.get_output_embeddings().weight.grad

    torch.testing.assert_close(*map(run, training_pair(head, False)))


def test_logits_are_returned_in_evaluation_without_labels_and_after_unfuse():
    fused, stock = training_pair("LlamaForCausalLM", True)
    inputs = labelled(fused)
    expected = stock(**inputs).logits
    assert fused(**inputs, return_dict=False)[1] is None
    assert pickle.loads(pickle.dumps(fused))(**inputs).logits is None
    torch.testing.assert_close(fused(**inputs | {"labels": None}).logits, expected)
    torch.testing.assert_close(copy.deepcopy(fused).eval()(**inputs).logits, expected)
    torch.testing.assert_close(ff.unfuse(fused)(**inputs).logits, expected)
    assert "skip_logits" not in vars(fused)


@pytest.mark.parametrize("watcher", ["hook", "parent's hook", "loss function", "patched loss"])
def test_other_code_gets_real_logits(watcher, monkeypatch):
    fused, stock = training_pair("BertLMHeadModel", True)
    inputs, seen, plain = labelled(fused), [], F.cross_entropy
    expected = stock(**inputs).loss
    if watcher.endswith("hook"):
        module = fused.get_output_embeddings() if watcher == "hook" else fused.cls
        module.register_forward_hook(lambda module, args, out: seen.append(out))
    elif watcher == "loss function":
        fused.loss_function = lambda **x: (seen.append(x["logits"]), stock.loss_function(**x))[1]
    else:
        monkeypatch.setattr(
            F, "cross_entropy", lambda x, *a, **k: (seen.append(x), plain(x, *a, **k))[1]
        )
    out = fused(**inputs)
    torch.testing.assert_close(out.loss, expected)
    assert out.logits is None
    assert [type(x) for x in seen] == [torch.Tensor]


@pytest.mark.parametrize("name", ["CrossEntropyLoss", "loss_function"])
def test_a_loss_that_is_patched_in_gets_real_logits(name, monkeypatch):
    head = "BertForMaskedLM" if name == "CrossEntropyLoss" else "LlamaForCausalLM"
    (fused, stock), seen = training_pair(head, True), []

    def loss(*args, logits=None, **_):
        seen.append(args[0] if logits is None else logits)
        return seen[0].sum()

    if name == "CrossEntropyLoss":
        monkeypatch.setattr(f"{type(stock).__module__}.{name}", lambda: loss)
    else:
        monkeypatch.setattr(type(stock), name, loss, raising=False)
    fused(**labelled(fused))
    assert [type(x) for x in seen] == [torch.Tensor]


def test_logits_that_are_capped_are_computed():
    fused, stock = training_pair("Gemma3ForCausalLM", True, final_logit_softcapping=2.0)
    conform_modules(fused, stock, lambda model, _: model(**labelled(model)).loss)


@pytest.mark.parametrize("head", KINDS[:2])
def test_padding_is_skipped_only_if_the_loss_does_not_read_it(head):
    fused, stock = training_pair(head, True, use_cache=False)
    assert max(tokens_in_layers(fused, labels=labelled(fused)["labels"])) == 12
    assert min(tokens_in_layers(fused, labels=inputs_for(fused)["input_ids"])) == 18
    conform_modules(fused, stock, lambda model, _: model(**labelled(model, "left")).loss)


def test_a_hundred_steps_follow_the_unfused_curve():
    def curve(model, _):
        model, losses = copy.deepcopy(model).train(), []
        optimizer, inputs = torch.optim.SGD(model.parameters(), 0.02), labelled(model)
        for _ in range(100):
            optimizer.zero_grad()
            losses.append(model(**inputs).loss)
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0] / 4
        return torch.stack(losses).detach()

    conform_modules(*training_pair("LlamaForCausalLM", True), curve)


def test_compiled():
    fused, stock = training_pair("LlamaForCausalLM", True, use_cache=False)
    out = torch.compile(fused, backend="eager")(**labelled(fused))
    assert out.logits is None
    torch.testing.assert_close(out.loss, stock(**labelled(stock)).loss)


def test_skip_logits_warns_where_it_does_nothing():
    with pytest.warns(UserWarning, match="skip_logits does nothing"):
        ff.fuse(nn.Linear(4, 4), skip_logits=True)
