"""What holds for every use of a model: generating, fine-tuning and int8."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from torch import nn

import fusedformer as ff
from conformance import arrange
from tiny_models import inputs_for, pair

HEAD = "Qwen3ForCausalLM"


@torch.no_grad()
def logits(model, ids, mask=None):
    return model(input_ids=ids, attention_mask=mask).logits


def scores_of_a_search(model, ids, mask=None):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True}
    mask = torch.ones_like(ids) if mask is None else mask
    out = model.generate(input_ids=ids, attention_mask=mask, output_logits=True, **options)
    return torch.stack(out.logits, 1)


def gradients(model, ids, mask=None):
    loss = model(input_ids=ids, attention_mask=mask, labels=ids).loss
    weights = [x for x in model.parameters() if x.requires_grad]
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights)])


def with_lora(model):
    torch.manual_seed(2)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def without_logits(model):
    model.training = True  # only the model itself, so that no dropout is on
    return ff.fuse(model, skip_logits=True)


# name -> (what is done to the fused model, and to the unfused one; the call; the relative error)
USES = {
    "generate": (None, None, scores_of_a_search, 1e-4),
    "loss": (without_logits, None, gradients, 1e-4),
    "lora": (with_lora, with_lora, gradients, 1e-4),
    "int8": (ff.quantize, None, logits, 0.08),
}


class Use:
    def __init__(self, name):
        *changes, self.call, self.error = USES[name]
        self.fused, self.stock = (
            change(model) if change else model
            for change, model in zip(changes, pair(HEAD), strict=True)
        )
        self.ids = inputs_for(self.stock, "none")["input_ids"]

    def agrees(self, *inputs):
        found, expected = (self.call(model, *inputs) for model in (self.fused, self.stock))
        return (found - expected).norm() <= self.error * expected.norm()


@pytest.fixture(params=USES)
def use(request):
    return Use(request.param)


def test_threads_share_one_model_and_get_the_same_bits(use):
    batches = [use.ids[: 1 + index % 3].roll(index, 1) for index in range(12)]
    expected = [use.call(use.fused, ids) for ids in batches]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda ids: use.call(use.fused, ids), batches)
    assert all(map(torch.equal, found, expected))


def test_a_sample_without_a_real_token_and_a_gap(use):
    mask = torch.ones_like(use.ids)
    mask[0] = mask[1, 2:4] = 0
    assert use.agrees(use.ids, mask)


def test_strided_tokens_and_masks(use):
    assert use.agrees(*(arrange(x, "reversed") for x in (use.ids, torch.ones_like(use.ids))))


CHANGES = {
    "in place": lambda model: [x.data.mul_(0.8) for x in model.parameters()],
    "new memory": lambda model: [setattr(x, "data", x.data * 0.8) for x in model.parameters()],
    "assigned": lambda model: model.load_state_dict(
        {name: x * 0.8 for name, x in model.state_dict().items()}, assign=True
    ),
    "cast and back": lambda model: model.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("use", ["generate", "loss", "lora"], indirect=True)
def test_new_weights_are_used(use, change):
    assert use.agrees(use.ids)
    CHANGES[change](use.stock)
    assert not use.agrees(use.ids)
    CHANGES[change](use.fused)
    assert use.agrees(use.ids)


def test_a_copy_outlives_its_original(use):
    original, use.fused = use.fused, copy.deepcopy(use.fused)
    for module in original.modules():
        if isinstance(module, nn.Embedding) or type(module).__name__.endswith("Norm"):
            module.weight = nn.Parameter(torch.full(module.weight.shape, torch.nan))
    assert use.agrees(use.ids)


@pytest.mark.parametrize("use", ["loss", "lora"], indirect=True)
def test_second_order_gradients(use):
    def curvature(model, ids):
        weights = [x for x in model.parameters() if x.requires_grad]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss = model(input_ids=ids, labels=ids).loss
        first = torch.autograd.grad(loss, weights, create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), weights)
        return torch.cat([x.flatten() for x in second])

    use.call = curvature
    assert use.agrees(use.ids)


@pytest.mark.parametrize("use", ["generate", "int8"], indirect=True)
def test_nan_stays_in_its_sample(use):
    def spoil(module, args, out):
        return out.index_fill(0, torch.tensor(1), torch.nan)

    clean = use.call(use.fused, use.ids)
    use.fused.get_input_embeddings().register_forward_hook(spoil)
    found = use.call(use.fused, use.ids)
    assert found[1].isnan().all()
    torch.testing.assert_close(found[::2], clean[::2])
