"""Inference leaves Python once for a whole stack, and training makes one node for a layer."""

import copy
import sys

import pytest
import torch
from torch import nn

import fusedformer as ff
from conformance import FASTEST_CPU, conform_modules, nodes_behind, randomize
from fusedformer import backends
from fusedformer.layers import program
from fusedformer.layers.chain import Chain
from fusedformer.ops.op import Op
from tiny_models import inputs_for, pair, tensors

CLASSIFIER = "BertForSequenceClassification"
# head -> (skip_padding, options of the call, stacks)
STACKS = {
    CLASSIFIER: (None, {}, 1),
    "MPNetForSequenceClassification": (None, {}, 1),
    "MPNetModel": (None, {}, 1),
    "ViTForImageClassification": (None, {}, 1),
    "T5EncoderModel": (True, {}, 1),
    "GPT2Model": (None, {"use_cache": False}, 1),
    "T5Model": (None, {"use_cache": False}, 2),
    "BartModel": (None, {"use_cache": False}, 2),
    "WhisperModel": (None, {"use_cache": False}, 2),
    "ModernBertForSequenceClassification": (None, {}, 1),
    "Gemma3TextForSequenceClassification": (None, {"use_cache": False}, 1),
    "Dinov2Model": (None, {}, 1),
    "CLIPTextModel": (None, {}, 1),
}
with_the_loop = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        (FASTEST_CPU, "float32"),
        (FASTEST_CPU, "bfloat16"),
        ("cpu-baseline", "float32"),
        ("cuda-emulated-upwards", "bfloat16"),
        ("cuda-emulated-downwards", "bfloat16"),
        ("cuda-gpu", "bfloat16"),
    ],
    indirect=True,
)


@pytest.fixture
def loop_calls(monkeypatch, device):
    """Counts the loop's calls, and fails the test if an op runs by itself."""
    calls, kernels = [], backends.kernels(backends.forced)
    run = kernels.layers
    monkeypatch.setattr(kernels, "layers", lambda *args: calls.append(run(*args)))
    monkeypatch.setattr("fusedformer.layers.chain.execute", None)
    return calls


@with_the_loop
@pytest.mark.parametrize("head", STACKS)
@pytest.mark.parametrize("kind", ["none", "right"])
@torch.no_grad()
def test_one_call_for_each_stack(head, kind, device, dtype, loop_calls):
    skip_padding, options, stacks = STACKS[head]
    fused, stock = (model.to(device, dtype) for model in pair(head, skip_padding))

    def run(model, convert):
        inputs = inputs_for(model, kind, convert)
        out = model(**inputs, **options)[0]
        return out[inputs["attention_mask"].bool()] if skip_padding else out

    conform_modules(fused, stock, run)
    assert len(loop_calls) == stacks


@with_the_loop
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_one_call_for_torchs_stacks(device, dtype, batch_first, norm_first, loop_calls):
    options = {"batch_first": batch_first, "norm_first": norm_first}
    stock = randomize(nn.Transformer(30, 3, 2, 3, 75, **options)).to(device, dtype).eval()
    source, target = (torch.randn(3, n, 30).to(device, dtype) for n in (21, 9))
    source, target = (x if batch_first else x.transpose(0, 1) for x in (source, target))
    pads = (torch.arange(21) >= torch.tensor([[21], [4], [9]])).to(device)
    causal = torch.ones(9, 9, dtype=torch.bool, device=device).triu(1)
    masks = {"tgt_mask": causal, "tgt_is_causal": True, "memory_key_padding_mask": pads}
    conform_modules(
        ff.fuse(copy.deepcopy(stock)),
        stock,
        lambda model, to: model(to(source), to(target), **masks),
    )
    assert len(loop_calls) == 2


@pytest.mark.parametrize("head", [CLASSIFIER, "MPNetForSequenceClassification", "T5Model"])
@pytest.mark.parametrize("count", [1, 3])
@torch.no_grad()
def test_a_batch_of_several_groups_and_calls(head, count, threads, monkeypatch):
    threads(count)
    monkeypatch.setattr(program, "_MOST_LAYERS", 1)
    mask = (torch.arange(90) < torch.randint(40, 91, (64, 1))).long()
    inputs = {"input_ids": torch.randint(3, 50, mask.shape) * mask, "attention_mask": mask}
    if head == "T5Model":
        inputs |= {"decoder_input_ids": torch.randint(3, 50, (64, 70)), "use_cache": False}
    conform_modules(*pair(head), lambda model, _: model(**inputs)[0])


@pytest.mark.parametrize("change", ["device", "dtype", "shape", "sparse"])
@torch.no_grad()
def test_a_weight_that_does_not_fit_is_left_to_the_ops(change):
    fused, stock = pair(CLASSIFIER)
    inputs = inputs_for(fused)
    fused(**inputs)
    dense = fused.bert.encoder.layer[1].output.dense
    weight = dense.weight.detach()
    changed = {
        "device": weight.to("meta"),
        "dtype": weight.bfloat16(),
        "shape": weight[:, 1:],
        "sparse": weight.to_sparse(),
    }
    dense.weight = nn.Parameter(changed[change])
    if change == "sparse":
        torch.testing.assert_close(fused(**inputs).logits, stock(**inputs).logits)
        return
    with pytest.raises(ValueError, match=r"weight must be|w2 must be|one device"):
        fused(**inputs)


@pytest.mark.parametrize("head", STACKS)
@pytest.mark.parametrize("is_training", [False, True])
def test_one_node_for_each_layer(head, is_training, monkeypatch):
    skip_padding, options, stacks = STACKS[head]
    fused, _ = pair(head, skip_padding)
    alone, run = [], Op.run
    monkeypatch.setattr(Op, "run", lambda op, *args: alone.append(op.name) or run(op, *args))
    out = fused.train(is_training)(**inputs_for(fused), **options)[0]
    assert alone == ["add_rms_norm"] * stacks * head.startswith("T5")  # after the last layer
    assert nodes_behind(out)["_LayerNodeBackward"] == 2 * stacks


@pytest.mark.parametrize("head", ["GPT2Model", "Qwen3Model", "T5Model"])
@pytest.mark.parametrize("first", [0, 1], ids=["with the output", "alone"])
def test_a_node_fills_a_new_cache_and_takes_its_gradients(head, first):
    fused, stock = pair(head)
    out = fused(**inputs_for(fused, "none"))[0]
    assert nodes_behind(out)["_LayerNodeBackward"] == (4 if head == "T5Model" else 2)
    conform_modules(fused, stock, lambda m, _: tensors(m(**inputs_for(m, "none")))[first:])


def op_by_op(monkeypatch):
    monkeypatch.setattr(Chain, "_is_plain", lambda *args: False)


@pytest.mark.parametrize("head", STACKS)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_node_draws_the_masks_and_gives_the_gradients_of_its_ops(
    head, order, autocast, monkeypatch
):
    skip_padding, options, _ = STACKS[head]
    model = pair(head, skip_padding)[0].train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def gradients():
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=autocast):
            loss = tensors(model(**inputs_for(model), **options))[0].float().sin().sum()
        for index in range(order):
            grads = torch.autograd.grad(
                loss, weights, create_graph=index + 1 < order, materialize_grads=True
            )
            flat = torch.cat([grad.flatten() for grad in grads])
            loss = flat.square().sum()
        return flat

    found = gradients()
    op_by_op(monkeypatch)
    expected = gradients()
    # Under autocast the second order is the reference's, which rounds in other places.
    assert (found - expected).norm() <= (0.1 if autocast else 1e-4) * expected.norm()


@pytest.mark.parametrize("frozen", ["query", "key", "LayerNorm", "bias", "layer.0", "embeddings"])
def test_frozen_weights_get_no_gradient(frozen):
    models = pair(CLASSIFIER)
    for model in models:
        for name, weight in model.named_parameters():
            weight.requires_grad_(frozen not in name and "embeddings" not in name)
    conform_modules(*models, lambda model, _: model(**inputs_for(model)).logits)


def test_weights_and_inputs_that_are_given_twice():
    stock = randomize(nn.TransformerDecoderLayer(16, 2, 16, 0.0))
    stock.linear2.weight, stock.norm3 = stock.linear1.weight, stock.norm1
    x = torch.randn(5, 2, 16)

    def run(model, convert):
        both = convert(x) * model.norm2.weight
        return model(both, both)

    conform_modules(ff.fuse(copy.deepcopy(stock)), stock, run)


@torch.no_grad()
def test_the_structure_is_found_once():
    def python_calls(model):
        inputs, count = inputs_for(model), [0]
        model(**inputs)

        def note(frame, event, _):
            count[0] += event == "call"

        sys.setprofile(note)
        try:
            model(**inputs)
        finally:
            sys.setprofile(None)
        return count[0]

    shallow, deep = (python_calls(pair(CLASSIFIER, num_hidden_layers=n)[0]) for n in (2, 12))
    assert shallow == deep
