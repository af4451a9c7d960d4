"""Work is skipped only where everything downstream is known to be blind to it."""

import copy

import peft
import pytest
import torch
from sentence_transformers.sentence_transformer import modules
from transformers.models.bart import modeling_bart

import fusedformer as ff
from conformance import kernel_calls
from tiny_bert import WIDTH
from tiny_models import inputs_for, layers_run, pair
from tiny_sentences import TEXTS, sentence_encoder

HEAD = "BertForSequenceClassification"
GENERATORS = ["BartForConditionalGeneration", "T5ForConditionalGeneration"]


def scores_and_source_tokens(model, **options):
    seen = []

    def record(ids, scores):
        seen.append(scores.clone())
        return scores

    inputs = inputs_for(model, "right")
    inputs.pop("decoder_input_ids")
    torch.manual_seed(0)
    with kernel_calls() as calls:
        model.generate(**inputs, max_new_tokens=3, logits_processor=[record], **options)
    return seen, next(iter(layers_run(calls)), None)


def source_tokens(fused, stock, **options):
    (found, tokens), (expected, _) = (
        scores_and_source_tokens(m, **options) for m in (fused, stock)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    return tokens


@pytest.mark.parametrize("head", GENERATORS)
@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"num_beams": 2, "length_penalty": 2.0, "no_repeat_ngram_size": 2}, 12),
        ({"do_sample": True, "top_p": 0.9, "num_return_sequences": 2}, 12),
        ({"cache_implementation": "static"}, 12),
        ({"use_cache": False}, 12),
        ({"prefill_chunk_size": 3}, 18),
        ({"output_hidden_states": True}, 18),
    ],
    ids=str,
)
@pytest.mark.parametrize("given_as", ["keywords", "default config"])
def test_options_of_generate(head, options, tokens, given_as):
    models = pair(head)
    if given_as == "default config":
        for model in models:
            model.generation_config.update(**options)
        options = {}
    assert source_tokens(*models, **options) == tokens


def test_an_option_that_is_not_known_counts_as_seeing():
    models = pair(GENERATORS[0])
    models[0].generation_config.a_new_option = 3
    assert source_tokens(*models) == 18


def test_a_decoder_layer_that_reads_the_whole_source():
    class Summarising(modeling_bart.BartDecoderLayer):
        def forward(self, x, mask=None, encoder_hidden_states=None, *args, **kwargs):
            x = x + encoder_hidden_states.mean(1, keepdim=True)
            return super().forward(x, mask, encoder_hidden_states, *args, **kwargs)

    models = pair(GENERATORS[0])
    for model in models:
        ff.unfuse(model).model.decoder.layers[1].__class__ = Summarising
    assert source_tokens(ff.fuse(models[0]), models[1]) == 18


@pytest.mark.parametrize("name", ["prepare_inputs_for_generation", "_sample", "forward"])
@pytest.mark.parametrize("on_class", [False, True])
def test_a_patched_step_of_generate_gets_the_whole_source(name, on_class, monkeypatch):
    fused, stock = pair(GENERATORS[0])
    owner = type(stock) if on_class else fused
    method = getattr(owner, name)

    def patched(*args, **kwargs):
        return method(*args, **kwargs)

    patched.__wrapped__ = method
    monkeypatch.setattr(owner, name, patched)
    assert source_tokens(fused, stock) == 18


def test_pefts_generate_still_skips():
    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    fused, stock = map(adapt, pair(GENERATORS[1]))
    inputs = inputs_for(fused)
    del inputs["decoder_input_ids"]
    for _ in range(2):
        with kernel_calls() as calls:
            assert torch.equal(*(m.generate(**inputs, max_new_tokens=3) for m in (fused, stock)))
        assert layers_run(calls)[0] == 12


@pytest.mark.parametrize("calls", ["bert", "bert.encoder"])
def test_a_hook_that_runs_the_base_model_again_gets_every_position(calls):
    def observe(model):
        seen = []

        def hook(module, args, out):
            handle.remove()
            inner = model.get_submodule(calls)
            seen.append((inner(out) if "." in calls else inner(**inputs_for(model)))[0])

        handle = model.bert.embeddings.register_forward_hook(hook)
        return model(**inputs_for(model)).logits, seen

    fused, stock = pair(HEAD)
    with kernel_calls() as kernels:
        found = observe(fused)
    torch.testing.assert_close(found, observe(stock))
    assert layers_run(kernels) == [18, 18, 12, 3]


def test_a_logits_processor_that_runs_the_encoder_gets_every_position():
    def observe(model):
        inputs, seen = inputs_for(model), []
        del inputs["decoder_input_ids"]

        def encode(ids, scores):
            seen.append(model.get_encoder()(**inputs)[0])
            return scores

        model.generate(**inputs, max_new_tokens=1, logits_processor=[encode])
        return seen

    torch.testing.assert_close(*map(observe, pair(GENERATORS[0])))


class ScaledByTheBatch(torch.Tensor):
    """A weight whose products depend on all tokens, as with dynamic quantization."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        x, weight, bias = args
        return function(x / x.abs().mean(), weight.as_subclass(torch.Tensor), bias)


@torch.no_grad()
def test_a_weight_of_another_class_sees_padding_and_is_named():
    models = pair(HEAD)
    for model in models:
        dense = model.bert.encoder.layer[0].intermediate.dense
        dense._parameters["weight"] = dense.weight.detach().as_subclass(ScaledByTheBatch)
    torch.testing.assert_close(*(model(**inputs_for(model)).logits for model in models))
    assert "layer.0.intermediate.dense: its weight is a ScaledByTheBatch" in ff.explain(models[0])


@pytest.mark.parametrize("kind", ["dora", "hooked base", "unknown base"])
@torch.no_grad()
def test_lora_takes_packed_tokens_only_if_all_of_it_does(kind):
    class Centring(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(1, keepdim=True))

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["value"], init_lora_weights=False, use_dora=kind == "dora"
        )
        base = peft.inject_adapter_in_model(config, model).bert.encoder.layer[0]
        base = base.attention.self.value.base_layer
        if kind == "unknown base":
            base.__class__ = Centring
        elif kind == "hooked base":
            base.register_forward_hook(lambda _, args, out: out - out.mean(1, keepdim=True))
        return model(**inputs_for(model)).logits

    fused, stock = pair(HEAD)
    with kernel_calls() as calls:
        found = adapted(fused)
    torch.testing.assert_close(found, adapted(stock))
    assert layers_run(calls)[0] == (12 if kind == "dora" else 18)


class ReadsTokens(modules.Normalize):
    def forward(self, features):
        return features | {"sentence_embedding": features["token_embeddings"].mean(1)}


def encoded_tokens(stock, **options):
    fused = ff.fuse(copy.deepcopy(stock))
    with kernel_calls() as calls:
        found = fused.encode(TEXTS, **options)
    torch.testing.assert_close(found, stock.encode(TEXTS, **options))
    return layers_run(calls)


@pytest.mark.parametrize(
    "mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("include_prompt", [False, True])
def test_every_pooling(tmp_path, mode, side, include_prompt):
    after = modules.Dense(WIDTH, 8), modules.LayerNorm(8), modules.Dropout(), modules.Normalize()
    model = sentence_encoder(tmp_path, *after, pooling_mode=mode, include_prompt=include_prompt)
    model.tokenizer.padding_side = side
    first, last = encoded_tokens(model, prompt="the ", normalize_embeddings=True)
    assert first == (21 if side == "right" else 23)
    is_first = (mode, side, include_prompt) == ("cls", "right", True)
    assert last == (3 if is_first or mode == "lasttoken" else first)


@pytest.mark.parametrize("step", ["subclass", "dense", "normalize"])
def test_a_module_after_the_pooling_that_reads_tokens(tmp_path, step):
    names = {"module_input_name": "token_embeddings", "module_output_name": "sentence_embedding"}
    steps = {
        "subclass": ReadsTokens(),
        "dense": modules.Dense(WIDTH, 8, **names),
        "normalize": modules.Normalize(**names),
    }
    assert encoded_tokens(sentence_encoder(tmp_path, steps[step])) == [30, 30]


@pytest.mark.parametrize("output_value", [None, "token_embeddings"])
def test_other_outputs_of_encode(tmp_path, output_value):
    stock = sentence_encoder(tmp_path)
    found, expected = (
        m.encode(TEXTS, output_value=output_value) for m in (ff.fuse(copy.deepcopy(stock)), stock)
    )
    if output_value is None:
        found, expected = ([x["token_embeddings"] for x in out] for out in (found, expected))
    torch.testing.assert_close(found, expected)


def test_a_patched_pooling(tmp_path, monkeypatch):
    model = sentence_encoder(tmp_path)
    assert encoded_tokens(model) == [18, 18]
    monkeypatch.setattr(modules.Pooling, "_forward_padded", lambda _, x, *a, **k: [x.mean(1)])
    assert encoded_tokens(model) == [30, 30]


def test_a_sentence_encoder_in_a_pool_of_processes(tmp_path):
    stock = sentence_encoder(tmp_path)
    fused = ff.fuse(copy.deepcopy(stock))
    torch.testing.assert_close(fused.encode(TEXTS, device=["cpu", "cpu"]), stock.encode(TEXTS))
