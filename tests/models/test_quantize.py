"""`quantize` gives nearly the same answers, on every kind of model and every path through it."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fusedformer as ff
from benchmarks.cpu.int8_accuracy import compare, relative_error
from conformance import assert_same_but_for_a_step, kernel_calls, randomize
from fusedformer.backends.cpu import extension
from fusedformer.cli.precisions import weight_bytes
from fusedformer.layers.half_weight import HalfWeight
from fusedformer.layers.int8_weight import Int8Weight
from tiny_models import HEADS, inputs_for, pair, tensors
from tiny_sentences import TEXTS, sentence_encoder
from unknown_models import WIDTH, Block

# One product is about 1% off, and these random models amplify that.
CLOSE = 0.08
PRODUCTS = {"linear", "linear_direct", "qkv", "feed_forward"}


def quantized_pair(head, **options):
    fused, stock = pair(head, **options)
    return ff.quantize(fused), stock


def in_int8(model):
    return {name for name, x in model.named_parameters() if type(x) is Int8Weight}


def first_output(model, **options):
    return tensors(model(**inputs_for(model), **options))[0]


@pytest.mark.parametrize("head", [x for x in HEADS if x.endswith(("Model", "CausalLM"))])
@torch.no_grad()
def test_every_family(head):
    model, stock = quantized_pair(head)
    layers = [name for name, x in model.named_modules() if hasattr(x, "feed_forward_chunk")]
    assert all(any(x.startswith(name) for x in in_int8(model)) for name in layers)
    assert 1e-4 < relative_error(first_output(model), first_output(stock)) < CLOSE


@pytest.mark.parametrize(
    "head", ["BertModel", "GPT2Model", "ModernBertModel", "Qwen3Model", "BartModel", "T5Model"]
)
@torch.no_grad()
def test_the_loop_the_ops_and_the_models_own_code_agree(head):
    model, _ = quantized_pair(head)
    with kernel_calls() as calls:
        looped = first_output(model, use_cache=False)
    assert "layer" in dict(calls)
    with ff.backend("reference"):
        assert_same_but_for_a_step(first_output(model, use_cache=False), looped)
    with torch.overrides.BaseTorchFunctionMode(), kernel_calls() as calls:
        assert_same_but_for_a_step(first_output(model), looped)
    assert dict(calls).keys() == {"int8_linear"}


@pytest.mark.parametrize("head", ["GPT2LMHeadModel", "LlamaForCausalLM", "BertForMaskedLM"])
@pytest.mark.parametrize("is_tied", [True, False])
def test_the_vocabulary_stays_in_float(head, is_tied):
    model, stock = quantized_pair(head, tie_word_embeddings=is_tied)
    model.tie_weights()
    weight = model.get_output_embeddings().weight
    expected = stock.get_output_embeddings().weight
    assert type(weight) is (HalfWeight if model.can_generate() else nn.Parameter)
    assert weight.dtype is model.dtype is torch.float32
    assert torch.equal(weight, expected.half().float() if model.can_generate() else expected)
    assert (weight is model.get_input_embeddings().weight) == is_tied


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_halved_vocabulary_is_read_where_it_lies(mode, monkeypatch):
    model, _ = quantized_pair("GPT2LMHeadModel")
    weight, x, ids = model.lm_head.weight, torch.randn(2, 3, WIDTH), torch.tensor([[4, 9]])
    values = weight.dequantize()
    monkeypatch.setattr(HalfWeight, "dequantize", None)
    with mode():
        for found in (model.lm_head(x), nn.functional.linear(x, weight), x @ weight.t()):
            torch.testing.assert_close(found, x @ values.T)
        assert torch.equal(model.transformer.wte(ids), values[ids])
        with kernel_calls() as calls:
            model.generate(ids, max_new_tokens=3, min_new_tokens=3)
    assert [name for name, _ in calls][-4:] == ["layer"] * 4
    with pytest.raises(RuntimeError, match="cannot change a weight"):
        weight.data.zero_()


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_a_vocabulary_that_float16_cannot_hold_stays_as_it_is(scale):
    model = pair("GPT2LMHeadModel")[1]
    model.lm_head.weight.data *= scale
    assert type(ff.quantize(model).lm_head.weight) is nn.Parameter


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_generator_can_be_cast_copied_and_compiled(dtype, monkeypatch):
    monkeypatch.setattr("fusedformer.models.embedding._LEAST_WEIGHTS", 0)
    model, _ = quantized_pair("LlamaForCausalLM", tie_word_embeddings=dtype is torch.bfloat16)
    options = {"max_new_tokens": 3, "suppress_tokens": list(range(49))}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ids = inputs_for(model)["input_ids"][:1]
    expected = torch.stack(model.generate(ids, **options).logits)
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True)(ids).logits
    assert_same_but_for_a_step(compiled[:, -1], expected[0])
    other = pickle.loads(pickle.dumps(copy.deepcopy(model))).to(dtype)
    assert other.lm_head.weight.dtype is dtype
    assert relative_error(torch.stack(other.generate(ids, **options).logits), expected) < CLOSE


@pytest.mark.parametrize(
    "head", ["GPT2LMHeadModel", "LlamaForCausalLM", "T5ForConditionalGeneration"]
)
@pytest.mark.parametrize("num_beams", [1, 2])
def test_generate_scores_as_the_float_model_does(head, num_beams):
    """Only one token is allowed, so that the best beam is the same for both."""
    options = {"max_new_tokens": 3, "suppress_tokens": list(range(49)), "num_beams": num_beams}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    model, stock = quantized_pair(head)
    ids = inputs_for(model)["input_ids"][:1]
    with kernel_calls() as calls:
        found, expected = (torch.stack(x.generate(ids, **options).logits) for x in (model, stock))
    assert "layer" in dict(calls)
    assert len(found) == 3
    assert relative_error(found[:, 0], expected[:, 0]) < CLOSE


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("made_in", [torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("kind", ["unknown", "attention", "transformer", "linear"])
def test_models_of_no_family(kind, mode, made_in):
    x, y = torch.randn(2, 5, WIDTH), torch.randn(2, 3, WIDTH)
    stock, args = {
        "unknown": (Block(), [x]),
        "attention": (nn.MultiheadAttention(WIDTH, 4, batch_first=True), [x, y, y]),
        "transformer": (nn.Transformer(WIDTH, 4, 1, 1, 48, batch_first=True), [x, y]),
        "linear": (nn.Linear(WIDTH, 40), [x]),
    }[kind]
    model = copy.deepcopy(randomize(stock).eval())
    with made_in():
        ff.quantize(model)
    assert in_int8(model) == {name for name, x in stock.named_parameters() if x.dim() == 2}
    with mode(), kernel_calls() as calls:
        assert 1e-4 < relative_error(tensors(model(*args))[0], tensors(stock(*args))[0]) < CLOSE
    assert {"layer", "int8_linear"} & dict(calls).keys()
    assert not PRODUCTS & dict(calls).keys()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_code_that_reads_a_weight_gets_its_product_or_its_values(mode):
    stock, x = nn.Linear(40, 48), torch.randn(3, 40)
    weight = ff.quantize(copy.deepcopy(stock)).weight
    in_int8 = [
        lambda w: F.linear(x, w),
        lambda w: x @ w.T,
        lambda w: x @ w.transpose(0, 1)[:, 5:29],
        lambda w: F.linear(x, w.chunk(3)[1]),
        lambda w: F.linear(x.double(), w.double()),
    ]
    in_float = [lambda w: w[:, 3:9] * 1, lambda w: w[::2] * 1, lambda w: w.square().sum(0)]
    for read in in_int8 + in_float:
        with mode(), kernel_calls() as calls:
            assert relative_error(read(weight), read(stock.weight)) < 0.02
        assert bool(calls) == (read in in_int8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head", ["BertModel", "LlamaModel", "T5Model"])
@torch.no_grad()
def test_half_precision_before_or_after_and_autocast(head, dtype):
    fused, stock = pair(head)
    models = (
        ff.quantize(copy.deepcopy(fused).to(dtype)),
        ff.quantize(copy.deepcopy(fused)).to(dtype),
    )
    for model in models:
        assert {x.dtype for x in model.parameters()} == {dtype}
        assert in_int8(model)
        assert relative_error(first_output(model), first_output(stock)) < CLOSE
    with torch.autocast("cpu", dtype):
        found, expected = first_output(ff.quantize(fused)), first_output(stock)
    assert found.dtype is expected.dtype
    assert relative_error(found, expected) < CLOSE


@torch.no_grad()
def test_a_hook_runs_and_nan_stays_in_its_sample():
    model, stock = quantized_pair("BertModel")
    for each in (model, stock):
        each.encoder.layer[0].attention.self.value.register_forward_hook(lambda _, x, y: -y)
    assert relative_error(first_output(model), first_output(stock)) < CLOSE
    x = torch.randn(3, 4, model.config.hidden_size)
    x[1, 2, 0] = torch.nan
    assert model(inputs_embeds=x)[0].isnan().flatten(1).any(1).tolist() == [False, True, False]


@torch.no_grad()
def test_norm_weights_of_zero():
    fused, stock = pair("BertModel")
    for each in (fused, stock):
        each.embeddings.LayerNorm.weight[:5] = 0
        each.encoder.layer[1].attention.output.LayerNorm.weight.zero_()
    assert relative_error(first_output(ff.quantize(fused)), first_output(stock)) < CLOSE


@torch.no_grad()
def test_compiled():
    model, _ = quantized_pair("BertModel")
    found = torch.compile(model, backend="aot_eager", fullgraph=True)(**inputs_for(model))[0]
    assert_same_but_for_a_step(found, first_output(model))


@pytest.mark.parametrize("head", ["BertForSequenceClassification", "GPT2LMHeadModel", "T5Model"])
@torch.no_grad()
def test_copies_and_pickles_give_the_same_bits_and_a_second_quantize_changes_nothing(head):
    model, _ = quantized_pair(head)
    expected = first_output(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), ff.quantize(model)):
        assert in_int8(other) == in_int8(model)
        assert torch.equal(first_output(other), expected)
        with pytest.raises(RuntimeError, match="cannot train"):
            other.train()


@torch.no_grad()
def test_a_pickle_runs_on_every_instruction_set():
    model, x = ff.quantize(nn.Linear(70, 33)), torch.randn(9, 70)
    stored, expected = pickle.dumps(model), model(x)
    for name in (name for name, is_here in extension.instruction_sets().items() if is_here):
        with ff.instruction_set(name):
            assert torch.equal(pickle.loads(stored)(x), expected)


def test_a_pool_of_processes(tmp_path):
    model = ff.quantize(sentence_encoder(tmp_path))
    found = model.encode(TEXTS, device=["cpu", "cpu"], convert_to_tensor=True)
    assert_same_but_for_a_step(found, model.encode(TEXTS, convert_to_tensor=True))


def test_the_float_weights_are_freed_and_so_is_the_model():
    model = pair("BertModel", hidden_size=768, intermediate_size=3072, num_hidden_layers=1)[0]
    first_output(model)
    before, weight = weight_bytes(model.encoder), weakref.ref(model.pooler.dense.weight)
    gc.collect()
    gc.disable()
    try:
        first_output(ff.quantize(model))
        assert weight() is None
        assert weight_bytes(model.encoder) < 0.27 * before
        assert "weights are int8" in ff.explain(model)
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_encode_and_a_pipeline(tmp_path):
    stock = sentence_encoder(tmp_path)
    found, expected = (
        x.encode(TEXTS, convert_to_tensor=True) for x in (ff.quantize(copy.deepcopy(stock)), stock)
    )
    assert 1e-4 < relative_error(found, expected) < CLOSE
    pipeline = transformers.pipeline("feature-extraction", str(tmp_path), device="cpu")
    expected = pipeline(TEXTS[0], return_tensors=True)
    assert ff.quantize(pipeline) is pipeline
    again = transformers.pipeline(
        pipeline.task, pipeline.model, tokenizer=pipeline.tokenizer, device="cpu"
    )
    for each in (pipeline, again):
        assert 1e-4 < relative_error(each(TEXTS[0], return_tensors=True), expected) < CLOSE


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_a_real_encoder_is_within_three_percent(name):
    figures = compare(name, 12)
    assert figures["error"] < 0.03
    assert figures["least_cosine"] >= 0.999


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
def test_a_real_language_model_predicts_nearly_the_same(name):
    assert compare(name, 12)["kl"] < 0.004
