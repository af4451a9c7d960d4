"""What a quantised model cannot do gets one line, and changes neither the model nor a file."""

import copy
import pickle
from unittest.mock import patch

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import fusedformer as ff
from fusedformer.layers import int8_weight
from tiny_models import inputs_for, pair
from tiny_sentences import sentence_encoder
from unknown_models import WIDTH, Block


def snapshot(model):
    return [
        (type(x), x.training, set(vars(x)) - {"_fusedformer_memo"}, [*map(id, x.parameters())])
        for x in model.modules()
    ], [(x.device, x.dtype) for x in model.parameters()]


def weight_of(model):
    return next(x for x in model.parameters() if type(x) is int8_weight.Int8Weight)


ACTIONS = {
    "train": lambda model, _: model.train(),
    "unfuse": lambda model, _: ff.unfuse(model),
    "move to cuda": lambda model, _: model.cuda(),
    "move to cuda:1": lambda model, _: model.to("cuda:1", torch.float16),
    "move to meta": lambda model, _: model.to("meta"),
    "save a checkpoint": lambda model, path: torch.save(model.state_dict(), path),
    "save": lambda model, path: safetensors.torch.save_model(model, path),
    "load a checkpoint": lambda model, _: model.load_state_dict({}, strict=False),
    "change a weight": lambda model, _: weight_of(model).data.mul_(2),
    "change": lambda model, _: weight_of(model).data.__setitem__(0, 1),
}


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize(
    "build",
    [lambda: pair("BertForMaskedLM")[1], Block, lambda: nn.TransformerEncoderLayer(WIDTH, 4, 48)],
    ids=["bert", "unknown", "torch"],
)
def test_one_line_and_nothing_changes(build, action, tmp_path):
    model = ff.quantize(build())
    before = snapshot(model)
    with pytest.raises(RuntimeError, match=rf"\Acannot {action}.*ff.quantize.*\Z"):
        ACTIONS[action](model, tmp_path / "saved")
    assert snapshot(model) == before
    assert not list(tmp_path.iterdir())


def test_no_library_starts_to_save(tmp_path):
    encoder = ff.quantize(sentence_encoder(tmp_path / "source"))
    pipeline = ff.quantize(
        transformers.pipeline("feature-extraction", str(tmp_path / "source"), device="cpu")
    )
    for save in (
        encoder.save,
        encoder.save_pretrained,
        encoder[0].auto_model.save_pretrained,
        pipeline.save_pretrained,
        pipeline.model.save_pretrained,
    ):
        with pytest.raises(RuntimeError, match="cannot save a checkpoint"):
            save(str(tmp_path / "saved"))
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("head", ["BertModel", "LlamaForCausalLM"])
def test_backward_in_evaluation_mode(head):
    model = ff.quantize(pair(head)[1])
    with pytest.raises(RuntimeError, match="cannot compute gradients"):
        model(**inputs_for(model))[0].sum().backward()


def test_a_head_trains_on_a_frozen_quantised_model():
    model, head = ff.quantize(pair("BertModel")[1]).requires_grad_(False), nn.Linear(WIDTH, 2)
    head(model(**inputs_for(model))[0]).sum().backward()
    assert head.weight.grad.abs().sum() > 0


@torch.no_grad()
def test_an_adapter_is_refused_until_it_is_merged():
    config = peft.LoraConfig(target_modules=["value"], init_lora_weights=False)
    stock = pair("BertModel")[1]
    model, inputs = peft.get_peft_model(copy.deepcopy(stock), config), inputs_for(stock)
    before, expected = snapshot(model), model(**inputs)[0]
    with pytest.raises(ValueError, match=r"value has a LoRA.*merge_and_unload"):
        ff.quantize(model)
    assert snapshot(model) == before
    found = ff.quantize(model.merge_and_unload())(**inputs)[0]
    assert (found - expected).norm() < 0.1 * (stock(**inputs)[0] - expected).norm()


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_quantize_that_fails_leaves_the_model_as_it_was(is_fused):
    model = pair("BertModel", skip_padding=True)[not is_fused].train()
    before = snapshot(model)
    with (
        patch("fusedformer.models.quantize.guard", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        ff.quantize(model)
    assert snapshot(model) == before
    model.encoder.layer[1].output.dense.weight.data[3, 4] = torch.nan
    with pytest.raises(ValueError, match=r"layer\.1\.output\.dense\.weight.* not finite"):
        ff.quantize(model)
    assert snapshot(model) == before
    assert getattr(model.encoder, "skip_padding", None) is (is_fused or None)


def test_bad_arguments():
    with pytest.raises(TypeError, match="must be a torch"):
        ff.quantize("bert")
    with pytest.raises(ValueError, match="weight is on meta"):
        ff.quantize(nn.Linear(64, 64, device="meta"))
    with pytest.raises(ValueError, match="64 wide"):
        ff.quantize(nn.Linear(64, 64))(torch.zeros(2, 63))
    with pytest.warns(UserWarning, match="no large weight"):
        ff.quantize(nn.Linear(64, 2)).train()


def test_a_pickle_of_a_later_format_is_refused():
    with patch.object(int8_weight, "FORMAT", 3):
        stored = pickle.dumps(ff.quantize(nn.Linear(64, 64)))
    with pytest.raises(RuntimeError, match=r"format 3.*upgrade fusedformer"):
        pickle.loads(stored)
