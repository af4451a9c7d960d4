"""Decoding steps in one call, and the caches that they fill."""

import copy
import pickle
import re
import sys

import pytest
import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer

import fusedformer as ff
from conformance import FASTEST_CPU, conform_modules, kernel_calls
from fusedformer import backends
from fusedformer.models import cache_storage
from fusedformer.models.cache_storage import Lineage, storage_of
from tiny_models import inputs_for, layers_run, pair, tensors

LLAMA, GPT2, T5 = "LlamaForCausalLM", "GPT2LMHeadModel", "T5ForConditionalGeneration"
WHISPER = "WhisperForConditionalGeneration"
HEADS = [
    LLAMA,
    "Gemma3ForCausalLM",
    "MistralForCausalLM",
    GPT2,
    T5,
    "BartForConditionalGeneration",
    WHISPER,
]
OTHERS = [
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "MarianMTModel",
    *(f"{x}ForConditionalGeneration" for x in ("MBart", "M2M100", "MT5")),
]
ARGUMENT = (
    "cache"
    if "cache" in transformers.LlamaModel.forward.__wrapped__.__annotations__
    else "past_key_values"
)


@pytest.fixture(autouse=True)
def _little_room(monkeypatch):
    monkeypatch.setattr(cache_storage, "_LEAST_SPARE_TOKENS", 2)
    with torch.no_grad():
        yield


def cache_in(out):
    return next(x for x in out.values() if isinstance(x, transformers.Cache))


def decode(model, convert=lambda x: x, between=lambda cache, step: None, repeats=1):
    """The logits of a prompt and of several steps, and the cache after them."""
    inputs = {
        k: x.repeat_interleave(repeats, 0) for k, x in inputs_for(model, "left", convert).items()
    }
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    if model.config.is_encoder_decoder:  # as in `generate`, each source is encoded once
        source = {k: x[::repeats] for k, x in inputs.items() if k != name}
        inputs["encoder_outputs"] = (
            model.get_encoder()(**source)[0].repeat_interleave(repeats, 0),
        )
        del inputs[model.main_input_name]
    out = model(**inputs, use_cache=True)
    logits, cache = [out.logits[:, -1:]], cache_in(out)
    for step, count in enumerate([1, 1, 3, 1, 1, 1]):
        between(cache, step)
        ids = torch.arange(3 * repeats * count, device=model.device).view(-1, count) + step + 3
        inputs[name] = ids
        if name == "input_ids":
            mask = inputs["attention_mask"][:, : cache.get_seq_length()]
            inputs["attention_mask"] = torch.cat([mask, torch.ones_like(ids)], 1)
        logits.append(model(**inputs, **{ARGUMENT: cache}).logits)
    return logits, cache


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        (FASTEST_CPU, "float32"),
        (FASTEST_CPU, "bfloat16"),
        ("cpu-baseline", "float32"),
        ("cuda-emulated-upwards", "bfloat16"),
        ("cuda-gpu", "bfloat16"),
    ],
    indirect=True,
)
@pytest.mark.parametrize("head", HEADS)
def test_a_step_is_one_call(head, device, dtype, monkeypatch):
    fused, stock = (model.to(device, dtype) for model in pair(head))
    calls, kernels = [], backends.kernels(backends.forced)
    run = kernels.layers
    monkeypatch.setattr(kernels, "layers", lambda *args: calls.append(run(*args)))
    monkeypatch.setattr("fusedformer.layers.chain.execute", None)
    conform_modules(fused, stock, lambda model, to: decode(model, to, repeats=2)[0])
    assert len(calls) == 7 + fused.config.is_encoder_decoder


def reorder(*orders):
    return lambda cache, step: cache.reorder_cache(torch.tensor(orders[step % len(orders)]))


def scale_keys(cache, step):
    getattr(cache, "self_attention_cache", cache).layers[step % 2].keys.mul_(0.5)


def replace_values(cache, step):
    layer = getattr(cache, "self_attention_cache", cache).layers[0]
    layer.values = torch.ones(layer.keys.shape)


BETWEEN_STEPS = {
    "nothing": lambda cache, step: None,
    "beams": reorder([0, 0, 3, 2, 5, 5], [1, 0, 2, 3, 4, 4], [0, 1, 2, 3, 4, 5]),
    "any order": reorder([0, 1, 2, 2, 4, 5], [5, 0, 1, 1, 3, 2]),
    "a change in place": scale_keys,
    "an assignment": replace_values,
    "a copy": lambda cache, step: step % 2 and copy.deepcopy(cache),
}


def assert_same(fused, stock, **options):
    (logits, cache), (expected, own) = (decode(model, **options) for model in (fused, stock))
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    assert cache.get_seq_length() == own.get_seq_length()
    # What a decoder stores for padding that sees no key is of no account.
    found, wanted = ([x[..., -2:, :] for x in tensors(y) if x.dim() == 4] for y in (cache, own))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert [x.shape for x in tensors(cache)] == [x.shape for x in tensors(own)]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("between", BETWEEN_STEPS)
def test_whatever_is_done_to_a_cache_between_steps(head, between):
    assert_same(*pair(head), between=BETWEEN_STEPS[between], repeats=2)


@pytest.mark.parametrize("head", [LLAMA, T5])
def test_cropping_and_then_reordering(head):
    def between(cache, step):
        if step == 3:
            cache.crop(-2)
        BETWEEN_STEPS["beams"](cache, step)

    assert_same(*pair(head), between=between, repeats=2)


def test_a_cache_grows_in_place(monkeypatch):
    monkeypatch.setattr(cache_storage, "_LEAST_SPARE_TOKENS", 64)
    places = []

    def between(cache, step):
        BETWEEN_STEPS["beams"](cache, step)
        places.append(storage_of(cache.layers[1]).buffer.data_ptr())

    decode(pair(LLAMA)[0], between=between, repeats=2)
    assert len(set(places[1:])) == 1


@pytest.mark.parametrize("head", [T5, WHISPER])
def test_beams_share_their_source(head):
    _, cache = decode(pair(head)[0], between=BETWEEN_STEPS["beams"], repeats=2)
    layer = cache.cross_attention_cache.layers[0]
    assert len(storage_of(layer).buffer) == 3
    assert len(layer.keys) == 6


def test_only_the_tokens_in_which_beams_differ_move():
    lineage, first = Lineage().reordered([0, 0], 50)
    assert first == 0
    lineage, first = lineage.reordered([1, 0], 52)
    assert first == 50
    lineage, first = lineage.reordered([0, 0], 53)
    assert first == 50
    assert lineage.reordered([1, 1], 54)[1] == 53


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_transformers_own_and_is_left_alone(duplicate):
    fused, _ = pair(LLAMA)
    _, cache = decode(fused)
    twin = duplicate(cache)
    assert b"fusedformer" not in pickle.dumps(cache)
    assert all(type(x) is DynamicLayer and x.keys.is_contiguous() for x in twin.layers)
    held, before = cache.layers[0].keys, twin.layers[0].keys.clone()
    cache.crop(-3)
    fused(torch.full((3, 2), 7), **{ARGUMENT: cache})
    assert torch.equal(held, before)
    assert torch.equal(twin.layers[0].keys, before)


def test_a_cache_passes_between_fused_and_unfused_models_and_modes():
    fused, stock = pair(GPT2)
    ids, cache = torch.arange(3, 11)[None], DynamicCache()
    with torch.inference_mode():
        fused(ids[:, :3], **{ARGUMENT: cache})
    cache.reorder_cache(torch.tensor([0]))
    fused(ids[:, 3:4], **{ARGUMENT: cache})
    stock(ids[:, 4:5], **{ARGUMENT: cache})
    fused(ids[:, 5:6], **{ARGUMENT: cache})
    with torch.enable_grad():
        logits = fused(ids[:, 6:], **{ARGUMENT: cache}).logits
    torch.testing.assert_close(logits, stock(ids).logits[:, 6:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("owner", [DynamicCache, DynamicLayer])
def test_a_patched_update_is_called(owner, monkeypatch):
    update = owner.update
    monkeypatch.setattr(owner, "update", lambda self, key, *a, **k: update(self, 2 * key, *a, **k))
    assert_same(*pair(LLAMA))


def test_a_cache_of_other_samples_is_refused_and_kept():
    fused, _ = pair(LLAMA)
    _, cache = decode(fused)
    length = cache.get_seq_length()
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        fused(torch.full((2, 1), 7), **{ARGUMENT: cache})
    assert [x.keys.shape[::2] for x in cache.layers] == [(3, length)] * 2


@pytest.mark.parametrize("head", [LLAMA, "Gemma3ForCausalLM", T5])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 4, "num_return_sequences": 2},
        {"do_sample": True, "num_return_sequences": 3},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=str,
)
def test_long_searches_give_the_same_tokens(head, options):
    def tokens(model):
        inputs = {k: x[:1] for k, x in inputs_for(model, "none").items() if "decoder" not in k}
        torch.manual_seed(1)
        return model.generate(**inputs, max_new_tokens=24, **options)

    assert torch.equal(*map(tokens, pair(head)))


@pytest.mark.parametrize("head", [LLAMA, T5])
def test_int8_steps_agree_with_one_pass(head):
    model = ff.quantize(pair(head)[0])
    inputs = inputs_for(model, "none")
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    ids = inputs[name]
    expected = model(**inputs, use_cache=False).logits[:, -1:]
    cache = cache_in(model(**inputs | {name: ids[:, :-1], "attention_mask": None}))
    found = model(**inputs | {name: ids[:, -1:]}, **{ARGUMENT: cache}).logits
    assert storage_of(getattr(cache, "self_attention_cache", cache).layers[0]) is not None
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("head", [LLAMA, T5])
@pytest.mark.parametrize(
    "options",
    [
        {"min_new_tokens": 3, "eos_token_id": [2, 9, 50]},
        {"min_length": 9, "suppress_tokens": [4, 7, 99], "begin_suppress_tokens": [5]},
        {"do_sample": True, "top_k": 5, "top_p": 0.7},
        {"do_sample": True, "top_k": 4, "top_p": 0.1, "num_beams": 2},
    ],
    ids=str,
)
def test_quick_processors_give_the_same_scores(head, options, monkeypatch):
    def halve_in_place(ids, scores):
        return scores.mul_(0.5)

    def search(model):
        inputs = {k: x for k, x in inputs_for(model, "left").items() if "decoder" not in k}
        torch.manual_seed(1)
        returned = dict.fromkeys(
            ["output_scores", "output_logits", "return_dict_in_generate"], True
        )
        out = model.generate(
            **inputs, **options, **returned, max_new_tokens=6, logits_processor=[halve_in_place]
        )
        return out.sequences, out.scores, out.logits

    fused, stock = pair(head)
    expected, sort, isin = search(stock), torch.sort, torch.isin
    sizes = []
    monkeypatch.setattr(torch, "sort", lambda x, **k: sizes.append(x.shape[-1]) or sort(x, **k))
    monkeypatch.setattr(torch, "isin", lambda x, y: sizes.append(x.numel()) or isin(x, y))
    torch.testing.assert_close(search(fused), expected, rtol=1e-4, atol=1e-4)
    assert fused.config.vocab_size not in sizes


@pytest.mark.parametrize("head", [LLAMA, "Gemma3ForCausalLM", GPT2])
@pytest.mark.parametrize("kind", ["none", "left", "right", "middle"])
@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str
)
def test_a_prompt_computes_only_what_the_search_reads(head, kind, options):
    fused, stock = pair(head)
    inputs = inputs_for(stock, kind)

    def search(model, **more):
        seen = []
        with kernel_calls() as calls:
            note = [lambda ids, scores: seen.append(scores) or scores]
            model.generate(**inputs, **options, **more, max_new_tokens=3, logits_processor=note)
        return seen, layers_run(calls)[:2]

    (found, tokens), (expected, _) = search(fused), search(stock)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    mask = inputs["attention_mask"]
    # For a static cache, `generate` hands on a mask for every query.
    kept = 18 if "cache_implementation" in options else mask[:, :-1].sum() + 3
    assert tokens == [kept if kept < 16 else 18, 3]
    assert search(fused, return_dict_in_generate=True)[1] == [18, 18]


def modules_called(model, call):
    names, forward = (
        {id(x): name for name, x in model.named_modules()},
        torch.nn.Module._call_impl.__code__,
    )
    called = []
    sys.setprofile(
        lambda frame, event, _: (
            event == "call" and frame.f_code is forward and called.append(frame.f_locals["self"])
        )
    )
    try:
        call()
    finally:
        sys.setprofile(None)
    return [names[id(x)] for x in called]


@pytest.mark.parametrize(
    ("head", "options"),
    [
        *((head, {}) for head in [*HEADS, *OTHERS]),
        ("Gemma3ForCausalLM", {"final_logit_softcapping": 0.5}),
        (T5, {"tie_word_embeddings": False}),
        ("MarianMTModel", {"scale_embedding": True}),
    ],
    ids=str,
)
def test_a_step_calls_only_the_embeddings(head, options):
    fused, stock = pair(head, **options)
    for model in (fused, stock):
        getattr(model, "final_logits_bias", torch.zeros(50)).copy_(torch.arange(50))
    inputs = {k: x for k, x in inputs_for(stock, "left").items() if "decoder" not in k}
    settings = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    found, expected = (x.generate(**inputs, **settings).logits for x in (fused, stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    called = modules_called(fused, lambda: fused.generate(**inputs, **settings))
    last_step = called[len(called) - called[::-1].index("") :]
    assert last_step
    assert all(re.search("emb|wte|wpe|drop|shared|attention_bias", name) for name in last_step), (
        last_step
    )


@pytest.mark.parametrize("head", [LLAMA, GPT2, T5, WHISPER])
def test_a_hook_anywhere_sees_every_step(head):
    models = pair(head)
    for name, _ in models[1].named_modules():
        if "encoder." in name or ".1." in name:
            continue
        seen = [], []
        for model, shapes in zip(models, seen, strict=True):
            hook = model.get_submodule(name).register_forward_hook(
                lambda _, __, out, shapes=shapes: shapes.append(tensors(out)[0].shape)
            )
            decode(model)
            hook.remove()
        assert seen[0] == seen[1], name


def test_a_cache_that_keeps_more_than_the_window():
    def logits(model):
        ids, cache = torch.arange(3, 12)[None], DynamicCache()
        return [model(x, **{ARGUMENT: cache}).logits for x in ids.split([2] + [1] * 7, 1)]

    torch.testing.assert_close(*map(logits, pair("Gemma3ForCausalLM")), rtol=1e-4, atol=1e-4)
