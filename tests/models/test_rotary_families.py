"""Families with rotary positions: their windows, scalings, caches and last-token pooling."""

import types

import pytest
import torch
import transformers

import fusedformer as ff
from conformance import conform_modules, heavy, kernel_calls
from tiny_models import check, inputs_for, pair, tokens_in_layers

WINDOWED = ["ModernBertModel", "MistralModel", "Qwen3Model", "Gemma3TextModel"]
CLASSIFIER = "Qwen3ForSequenceClassification"
KINDS = ["none", "right", "left", "middle", "empty sample"]


@pytest.mark.parametrize("head", WINDOWED)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_windows_with_every_padding(head, kind, implementation):
    check(*pair(head, attn_implementation=implementation), kind)


@pytest.mark.parametrize("head", WINDOWED)
@pytest.mark.parametrize("kind", ["right", "left", "middle"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_windows_when_padding_is_skipped(head, kind, use_cache):
    fused, stock = pair(head, skip_padding=True, use_cache=use_cache)
    real = inputs_for(fused, kind)["attention_mask"].bool()
    assert tokens_in_layers(fused, kind)[0] < real.numel()
    check(fused, stock, kind, lambda out: out.last_hidden_state[real])


@pytest.mark.parametrize("head", WINDOWED)
@pytest.mark.parametrize("lengths", [[70, 70], [70, 33]], ids=str)
@torch.no_grad()
def test_no_mask_is_built_for_a_window(head, lengths):
    mask = (torch.arange(70) < torch.tensor(lengths)[:, None]).long()
    fused, _ = pair(head)
    with torch.profiler.profile(record_shapes=True) as profile:
        fused(input_ids=5 * mask, attention_mask=mask)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [2, 70, 32] in shapes
    assert not [shape for shape in shapes if shape[-2:] == [70, 70]]


@pytest.mark.parametrize("head", ["ModernBertForSequenceClassification", heavy("Gemma3TextModel")])
def test_every_backend_and_dtype(head, device, dtype):
    check(*(model.to(device, dtype) for model in pair(head)))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 2},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_every_scaling_of_the_angles(scaling):
    parameters = scaling | {"rope_theta": 100.0}
    check(*pair("LlamaModel", rope_parameters=parameters, max_position_embeddings=4))


@pytest.mark.parametrize("head", WINDOWED[:3])
@pytest.mark.parametrize("skip_padding", [None, True])
def test_positions_that_start_again(head, skip_padding):
    ids, positions = torch.randint(3, 50, (1, 11)), torch.tensor([[*range(6), *range(5)]])
    conform_modules(
        *pair(head, skip_padding, use_cache=False),
        lambda model, _: model(input_ids=ids, position_ids=positions)[0],
    )


@pytest.mark.parametrize("head", ["MistralModel", "LlamaModel"])
def test_the_callers_own_mask(head):
    ids, mask = torch.randint(3, 50, (2, 6)), (torch.rand(2, 1, 6, 6) + torch.eye(6)) > 0.5
    conform_modules(*pair(head), lambda model, _: model(input_ids=ids, attention_mask=mask)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_classifier_computes_its_last_token_alone(kind):
    fused, stock = pair(CLASSIFIER, use_cache=False)
    real = int(inputs_for(fused, kind)["attention_mask"].sum())
    if kind != "middle":  # whose gaps a window counts
        assert tokens_in_layers(fused, kind) == ([18, 18] if "empty" in kind else [real, 3])
    check(fused, stock, kind)


def test_a_classifier_that_returns_a_cache_or_reads_padding_computes_everything():
    assert tokens_in_layers(pair(CLASSIFIER)[0]) == [18, 18]
    fused, stock = pair(CLASSIFIER, use_cache=False, pad_token_id=49)
    assert tokens_in_layers(fused) == [18, 18]
    check(fused, stock)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
@pytest.mark.parametrize("kind", KINDS[:4])
def test_modernberts_poolings(pooling, kind):
    fused, stock = pair("ModernBertForSequenceClassification", classifier_pooling=pooling)
    if kind == "right":
        assert tokens_in_layers(fused) == [12, 3 if pooling == "cls" else 12]
    check(fused, stock, kind)


@pytest.mark.parametrize("head", ["MistralForCausalLM", "Gemma3ForCausalLM"])
def test_a_sliding_cache_holds_what_it_held(head):
    def run(model, _):
        ids = inputs_for(model, "none")["input_ids"]
        cache = model(ids[:, :4]).past_key_values
        logits = model(ids[:, 4:], past_key_values=cache).logits
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]

    conform_modules(*pair(head), run)


def test_a_patched_rotation_runs(monkeypatch):
    models = pair("LlamaModel")
    check(*models)
    source = transformers.models.llama.modeling_llama
    monkeypatch.setattr(source, "rotate_half", lambda x: x.flip(-1))
    check(*models)
    assert "rotate_half is replaced" in ff.explain(models[0])


class LigerRMSNorm:
    def forward(self, x):
        return torch.nn.functional.rms_norm(x, self.weight.shape, self.weight, 1e-6)


@pytest.mark.parametrize(
    ("repository", "norms"), [("kernels-community/liger-kernels", 4), ("someone/else", 0)]
)
def test_a_norm_from_the_kernel_hub(repository, norms):
    fused, stock = pair("LlamaModel")
    for module in fused.modules():
        if type(module).__name__ == "LlamaRMSNorm":
            module.forward = types.MethodType(LigerRMSNorm.forward, module)
            module._kernel_repo = types.SimpleNamespace(_repo_id=repository)
    with kernel_calls() as calls:
        torch.testing.assert_close(*(model(**inputs_for(model))[0] for model in (fused, stock)))
    assert sum(name.startswith("add_norm") for name, _ in calls) == norms
