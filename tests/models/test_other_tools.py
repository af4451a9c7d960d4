"""A fused model beside accelerate, autocast, pickle and other versions of transformers."""

import pickle
import weakref

import accelerate
import pytest
import torch
import transformers
from accelerate.hooks import remove_hook_from_submodules
from accelerate.utils import convert_outputs_to_fp32
from torch import nn

import fusedformer as ff
from conformance import conform_modules, kernel_calls
from fusedformer.cli.memory import peak_bytes
from tiny_models import inputs_for, layers_run, pair

HEAD = "BertForSequenceClassification"


def wrap_as_trainer_does(model):
    model.forward = convert_outputs_to_fp32(model.forward)


def compile_forward(model):
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="eager")


def offload(model):
    accelerate.cpu_offload(model, torch.device("cpu"))


@pytest.mark.parametrize("wrap", [wrap_as_trainer_does, compile_forward, offload])
@pytest.mark.parametrize("head", [HEAD, "T5ForConditionalGeneration"])
@torch.no_grad()
def test_a_wrapped_forward_outlives_unfuse_and_fuse(head, wrap):
    fused, stock = pair(head)
    inputs = inputs_for(stock)
    wrap(fused)
    for change in (ff.fuse, ff.unfuse, ff.fuse):
        torch.testing.assert_close(change(fused)(**inputs).logits, stock(**inputs).logits)


def test_fusing_again_keeps_a_wrapped_model_fused():
    fused, _ = pair(HEAD)
    wrap_as_trainer_does(fused)
    with kernel_calls() as calls:
        ff.fuse(fused)(**inputs_for(fused))
    assert layers_run(calls) == [12, 3]


@pytest.mark.parametrize("fuse_first", [False, True])
def test_a_wrapper_that_was_taken_off_leaves_no_trace(fuse_first):
    model = pair(HEAD)[not fuse_first]
    offload(model)
    remove_hook_from_submodules(model)
    with kernel_calls() as calls:
        (model if fuse_first else ff.fuse(model))(**inputs_for(model))
    assert layers_run(calls) == [12, 3]


def test_a_wrapped_torch_layer_outlives_unfuse():
    layer, x = nn.TransformerEncoderLayer(16, 2, 24, 0.0), torch.randn(5, 2, 16)
    expected = layer(x)
    wrap_as_trainer_does(ff.fuse(layer))
    assert torch.equal(ff.unfuse(layer)(x), expected)


def test_a_fused_class_can_be_pickled():
    for module in pair("BertForMaskedLM")[0].modules():
        assert pickle.loads(pickle.dumps(type(module))) is type(module)


def casts_of_weights(call):
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    shapes = (x.input_shapes[0] for x in profile.events() if x.name == "aten::_to_copy")
    return sum(sorted(shape) == [32, 48] for shape in shapes)


@pytest.mark.parametrize("head", ["GPT2LMHeadModel", "BartForConditionalGeneration"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_is_cast_once_in_an_autocast_region(head, mode):
    fused, _ = pair(head, n_inner=48)
    inputs = inputs_for(fused, "left")
    inputs.pop("decoder_input_ids", None)

    def generate():
        with mode(), torch.autocast("cpu", torch.bfloat16):
            fused.generate(**inputs, max_new_tokens=4, min_new_tokens=4)

    weights = sum(sorted(weight.shape) == [32, 48] for weight in fused.parameters())
    assert casts_of_weights(generate) == casts_of_weights(generate) == weights


def test_casts_end_with_their_region_and_follow_the_weights():
    weight, x = nn.Parameter(torch.ones(4, 4)), torch.ones(1, 4, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            assert ff.linear(x, weight)[0, 0] == 4
            weight.mul_(2)
            assert ff.linear(x, weight)[0, 0] == 8
            assert not ff.linear(x, weight.t()[1:3]).requires_grad
        out = ff.linear(x, weight)
        cast = weakref.ref(out.grad_fn.saved_tensors[1].untyped_storage())
        (out + ff.linear(x, weight.t())).sum().backward()
        del out
        assert cast() is not None
    assert cast() is None
    assert torch.equal(weight.grad, torch.full((4, 4), 2.0))
    weight.data.fill_(3)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert ff.linear(x, weight)[0, 0] == 12


@pytest.mark.parametrize(
    "head", [HEAD, "GPT2LMHeadModel", "T5ForConditionalGeneration", "BartForConditionalGeneration"]
)
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("products", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights_under_any_autocast(head, weights, products):
    fused, stock = (model.to(weights) for model in pair(head))

    def run(model, convert):
        with torch.autocast("cpu", products):
            return model(**inputs_for(model)).logits

    try:
        run(stock, None)
    except RuntimeError:
        pytest.skip("torch cannot run this pair either")
    conform_modules(fused, stock, run)
    conform_modules(ff.fuse(fused, skip_padding="T5" in head or None), stock, run)


@pytest.mark.parametrize("head", ["BertModel", "DistilBertModel"])
@torch.no_grad()
def test_a_chunked_feed_forward_saves_memory(head):
    inputs = {"input_ids": torch.ones(4, 64, dtype=torch.long)}
    peaks = []
    for size in (0, 8):
        sizes = {"intermediate_size": 2048, "hidden_dim": 2048, "chunk_size_feed_forward": size}
        fused, stock = pair(head, hidden_act="gelu", **sizes)
        torch.testing.assert_close(fused(**inputs)[0], stock(**inputs)[0])
        with ff.backend("reference"):  # like a GPU's kernels, it stores the hidden values
            peaks.append(peak_bytes(lambda m=fused: m(**inputs), torch.device("cpu")))
    assert peaks[1] < peaks[0] / 3


def test_a_hook_in_a_chunked_feed_forward_sees_the_chunks():
    def shapes(model):
        seen = []
        dense = model.encoder.layer[0].intermediate.dense
        dense.register_forward_hook(lambda _, args, out: seen.append(out.shape))
        return model(**inputs_for(model))[0], torch.tensor(seen)

    torch.testing.assert_close(*map(shapes, pair("BertModel", chunk_size_feed_forward=2)))


@pytest.mark.parametrize("version", ["4.57.1", "5.0.0rc1", "5.8.0", "5.13.2"])
def test_an_old_transformers_is_left_alone_with_a_warning(version, monkeypatch):
    _, stock = pair("MPNetForMaskedLM")
    classes = [type(module) for module in stock.modules()]
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.warns(UserWarning, match=f"5.17 or later, and this is {version}") as caught:
        ff.fuse(stock)
    assert len(caught) == 1
    assert [type(module) for module in stock.modules()] == classes
    assert version in ff.explain(stock)


def test_explain_names_what_runs_on_torch():
    small = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(num_hidden_layers=2, patch_size=2, **small)
    lines = ff.explain(ff.fuse(transformers.SiglipVisionModel(config))).splitlines()
    # A convolution of 16 * 12 weights, beside 3 * 8 squares of 16.
    assert lines[-3:] == [
        "96.9% of the weights in products run on fused kernels.",
        "The rest run on torch:",
        "  embeddings.patch_embedding: it is a convolution",
    ]


def test_explain_counts_everything_in_a_language_model():
    assert ff.explain(pair("GPT2LMHeadModel")[0]).endswith(
        "\n100% of the weights in products run on fused kernels."
    )
