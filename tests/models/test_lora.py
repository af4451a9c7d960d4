"""PEFT's LoRA layers as leaves of a fused layer."""

import peft
import pytest
import torch

from conformance import conform_modules, kernel_calls
from tiny_models import check, inputs_for, pair

HEAD = "LlamaForCausalLM"


def config(**options):
    return peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)


def adapted(head=HEAD, **options):
    def adapt(model):
        torch.manual_seed(2)
        return peft.get_peft_model(model, config(**options)).eval()

    return [adapt(model) for model in pair(head)]


def kernels_in(model):
    with kernel_calls() as calls:
        model(**inputs_for(model)).logits.sum().backward()
    return [name for name, _ in calls]


def logits(out):
    return out.logits


@pytest.mark.parametrize("head", [HEAD, "BertForMaskedLM", "ModernBertForMaskedLM"])
def test_frozen_products_and_activations_are_fused(head):
    fused, _ = adapted(head)
    assert kernels_in(fused).count("activation_backward") >= 2


def add_second(model):
    torch.manual_seed(3)
    model.add_adapter("second", config(r=3, lora_alpha=5))
    model.set_adapter("second")


def scale(model):
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.scale_layer(3)


def test_each_change_of_state_is_followed():
    changes = [
        scale,
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.base_model.enable_adapter_layers(),
        add_second,
        lambda model: model.base_model.set_adapter(["default", "second"]),
        lambda model: model.delete_adapter("default"),
        lambda model: model.merge_adapter(),
        lambda model: model.base_model.disable_adapter_layers(),
    ]
    fused, stock = adapted()
    for change in [lambda model: None, *changes]:
        change(fused), change(stock)
        check(fused, stock, select=logits)


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("option", ["use_dora", "lora_bias", "use_rslora"])
def test_variants(option):
    check(*adapted(**{option: True}), select=logits)


def test_an_adapter_for_each_sample():
    models = adapted()
    for model in models:
        add_second(model)
    names = ["second", "__base__", "default"]
    with torch.no_grad():
        found = [x.eval()(**inputs_for(x), adapter_names=names).logits for x in models]
    torch.testing.assert_close(*found)


def test_float32_adapters_of_a_half_precision_model():
    fused, stock = (x.bfloat16() for x in adapted())
    for name, weight in (*fused.named_parameters(), *stock.named_parameters()):
        weight.data = weight.data.float() if "lora_" in name else weight.data
    conform_modules(fused, stock, lambda model, _: model(**inputs_for(model)).logits)


@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_applies_to_the_adapter_alone_and_only_in_training(p):
    fused, stock = adapted(lora_dropout=p)
    check(fused, stock, select=logits)
    first, second = (fused.train()(**inputs_for(fused)).logits for _ in range(2))
    assert torch.equal(first, second) == (p == 1)
    if p == 1:
        with stock.disable_adapter():
            torch.testing.assert_close(first, stock(**inputs_for(stock)).logits)
