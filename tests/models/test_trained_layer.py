"""With Hopper's products, a layer's forward and its backward are each one call."""

import copy
from functools import partial

import peft
import pytest
import torch
from torch import nn

import fusedformer as ff
from conformance import conform_modules, nodes_behind, randomize
from fusedformer.backends import cuda_library
from fusedformer.models.fused_module import FusedModule
from tiny_models import inputs_for, pair, tensors

pytestmark = pytest.mark.parametrize("device", ["cuda-emulated-upwards", "cuda-gpu"], indirect=True)

CLASSIFIER = "BertForSequenceClassification"
_DROPOUTS = {"attention_dropout": 0.1, "mlp_dropout": 0.2}
# Norms after, before and for each head, none at all in one place, gates, stacked and transposed
# weights, grouped heads, rotary positions, windows, packed tokens and masks.
HEADS = {
    CLASSIFIER: {},
    "BertModel": {},
    "GPT2Model": {},
    "ModernBertForSequenceClassification": _DROPOUTS,
    "MistralModel": {"head_dim": 16},
    "Qwen3Model": {},
}


@pytest.fixture(autouse=True)
def _needs_hopper(device):
    if not cuda_library.runs_hopper_products(torch.device(device)):
        pytest.skip("needs a Hopper card, and its products built")


def models(head, device, dtype, **options):
    return [model.to(device, dtype) for model in pair(head, **HEADS.get(head, {}), **options)]


def adapted(head, device, dtype, are_wide=True, **options):
    """By default PEFT keeps the adapters in float32."""

    def adapt(model):
        torch.manual_seed(2)
        settings = {"target_modules": "all-linear", "lora_alpha": 5, "init_lora_weights": False}
        config = peft.LoraConfig(**settings | options, fan_in_fan_out=head == "GPT2Model")
        return peft.get_peft_model(model, config, autocast_adapter_dtype=are_wide).eval()

    return [adapt(model) for model in models(head, device, dtype)]


def loops_behind(out):
    return nodes_behind(out)["_TrainedLayerNodeBackward"]


def is_fused(model):
    return any(isinstance(x, FusedModule) for x in model.modules())


def running(kind="right", autocast=None, loops=2):
    def run(model, convert):
        is_cast = autocast is not None and model.dtype is torch.float32
        with torch.autocast(model.device.type, autocast, enabled=is_cast):
            out = model(**inputs_for(model, kind, convert))[0]
        assert loops_behind(out) == loops * is_fused(model)
        return out

    return run


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("kind", "dtype", "autocast"),
    [
        ("right", "bfloat16", None),
        ("none", "float16", None),
        ("right", "float32", torch.bfloat16),
    ],
    indirect=["dtype"],
)
def test_gradients(head, kind, device, dtype, autocast):
    conform_modules(*models(head, device, dtype), running(kind, autocast))


@pytest.mark.parametrize(
    ("head", "options"),
    [
        (CLASSIFIER, {}),
        (CLASSIFIER, {"r": 3, "target_modules": ["query", "value"], "bias": "all"}),
        ("GPT2Model", {"r": 12}),
        ("ModernBertForSequenceClassification", {}),
        ("Qwen3Model", {"r": 72, "target_modules": ["k_proj", "up_proj", "down_proj"]}),
    ],
)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_adapters(head, options, device, autocast):
    both = adapted(head, device, torch.float32 if autocast else torch.bfloat16, **options)
    conform_modules(*both, running(autocast=autocast))


def test_float32_adapters_are_not_narrowed_to_float16(device):
    conform_modules(*adapted(CLASSIFIER, device, torch.float16), running(loops=0))


def test_half_precision_weights_under_autocast(device):
    def run(model, _):
        with torch.autocast(device, torch.bfloat16, enabled=model.dtype is torch.bfloat16):
            out = model(**inputs_for(model))[0]
        assert loops_behind(out) == 2 * is_fused(model)
        return out

    conform_modules(*adapted("MistralModel", device, torch.bfloat16), run)


@pytest.mark.parametrize("has_adapters", [False, True])
@torch.no_grad()
def test_inference_that_the_loop_cannot_serve(device, has_adapters):
    def run(model, _):
        is_cast = model.dtype is torch.float32
        with (
            torch.autocast(device, torch.float16, enabled=is_cast),
            torch.profiler.profile() as seen,
        ):
            out = model(**inputs_for(model))[0]
        assert sum("layer_forward" in x.name for x in seen.events()) == 2 * is_fused(model)
        return out

    make, dtype = (adapted, torch.bfloat16) if has_adapters else (models, torch.float32)
    conform_modules(*make(CLASSIFIER, device, dtype), run)


@pytest.mark.parametrize("head", ["GPT2Model", "MistralModel"])
@pytest.mark.parametrize("first", [0, 1], ids=["with the output", "alone"])
def test_gradients_that_come_through_the_cache(head, first, device):
    def run(model, _):
        out = model(**inputs_for(model, "none"))
        assert loops_behind(out[0]) == 2 * is_fused(model)
        return tensors(out)[first:]

    conform_modules(*models(head, device, torch.bfloat16), run)


@pytest.mark.parametrize("frozen", ["query", "output.dense", "LayerNorm", "bias", "layer.1"])
def test_frozen_weights_get_no_gradient(frozen, device):
    both = models(CLASSIFIER, device, torch.bfloat16)
    for model in both:
        for name, weight in model.named_parameters():
            weight.requires_grad_(frozen not in name and "embeddings" not in name)
    conform_modules(*both, running())


@pytest.mark.parametrize("head", ["BertModel", "GPT2Model", "ModernBertForSequenceClassification"])
@pytest.mark.parametrize(
    ("autocast", "has_adapters"), [(False, False), (True, False), (False, True)]
)
def test_backward_has_the_masks_of_forward(head, device, autocast, has_adapters, monkeypatch):
    """The reference, which gives second-order gradients, is told the seeds."""
    make = partial(adapted, are_wide=False, lora_dropout=0.3) if has_adapters else models
    model = make(head, device, torch.float32 if autocast else torch.float16)[0].train()
    with torch.autocast(device, torch.float16, enabled=autocast):
        outs = [model(**inputs_for(model))[0] for _ in range(2)]
    assert loops_behind(outs[0]) == 2
    assert not torch.equal(*outs)
    monkeypatch.undo()
    loss, weights = outs[0].float().sin().sum(), [x for x in model.parameters() if x.requires_grad]

    def gradients(**options):
        found = torch.autograd.grad(loss, weights, materialize_grads=True, **options)
        return torch.cat([x.flatten() for x in found]).float()

    found = gradients(retain_graph=True)
    with ff.backend("reference"):
        expected = gradients(create_graph=True)
    assert expected.requires_grad
    assert (found - expected).norm() <= 0.01 * expected.norm()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_changes_nothing(device, use_reentrant):
    model = models(CLASSIFIER, device, torch.bfloat16)[0].train()

    def gradients():
        torch.manual_seed(1)
        model.zero_grad()
        model(**inputs_for(model)).logits.sum().backward()
        return [x.grad for x in model.bert.encoder.parameters()]

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert all(map(torch.equal, gradients(), expected))


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("MPNetModel", {}),
        ("Dinov2Model", {}),
        ("RobertaModel", {"intermediate_size": 50}),
    ],
)
def test_other_layers_take_the_tape(head, options, device):
    conform_modules(*models(head, device, torch.bfloat16, **options), running(loops=0))


@pytest.mark.parametrize("shared", ["weight", "module"])
@pytest.mark.parametrize(("norm_first", "batch_first"), [(False, False), (True, True)])
def test_weights_that_serve_twice_and_a_strided_gradient(device, shared, norm_first, batch_first):
    layer = nn.TransformerEncoderLayer(
        16, 2, 16, 0.0, batch_first=batch_first, norm_first=norm_first
    )
    stock = randomize(layer).to(device, torch.bfloat16)
    if shared == "weight":
        stock.linear2.weight = stock.linear1.weight
    else:
        stock.norm2 = stock.norm1
    fused, x = ff.fuse(copy.deepcopy(stock)), torch.randn(2, 5, 16).to(device, torch.bfloat16)
    assert loops_behind(fused(x)) == (shared == "weight")
    conform_modules(fused, stock, lambda model, to: model(to(x)).transpose(0, 2)[1:])


def test_a_weight_that_has_changed_since_forward_is_an_error(device):
    model = models(CLASSIFIER, device, torch.bfloat16)[0]
    out = model(**inputs_for(model)).logits
    with torch.no_grad():
        model.bert.encoder.layer[0].output.dense.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_same_bits_on_every_run_and_nan_stays_in_its_sample(device):
    model = adapted("BertModel", device, torch.bfloat16, lora_dropout=0.1, bias="all")[0].train()
    x = torch.randn(3 if device == "cpu" else 300, 20, model.config.hidden_size)
    x = x.to(device, torch.bfloat16).requires_grad_()
    grad, weights = torch.randn_like(x), [y for y in model.parameters() if y.requires_grad]

    def gradients():
        torch.manual_seed(1)
        out = model(inputs_embeds=x)[0]
        assert loops_behind(out) == 2
        return torch.autograd.grad(out, [x, *weights], grad, materialize_grads=True)

    clean = gradients()
    assert all(map(torch.equal, gradients(), clean))
    x.data[1, 3] = torch.nan
    assert torch.equal(gradients()[0][::2], clean[0][::2])


def test_in_a_graph_on_a_side_stream(device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    layer = nn.TransformerEncoderLayer(64, 2, 128, 0.1, batch_first=True)
    layer = ff.fuse(layer.to(device, torch.bfloat16))
    x = torch.randn(4, 70, 64, device=device, dtype=torch.bfloat16)

    def step():
        out = layer(x)
        assert loops_behind(out) == 1
        return torch.autograd.grad(out.sin().sum(), list(layer.parameters()))

    torch.manual_seed(1)
    expected = step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    torch.cuda.synchronize()
    torch.manual_seed(1)
    graph.replay()
    assert all(map(torch.equal, found, expected))
    graph.replay()
    assert not any(map(torch.equal, found[:4], expected))
