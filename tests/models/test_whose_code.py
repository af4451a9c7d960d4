"""Whatever a user has put in the libraries' place runs, and sees what it would see unfused."""

import copy
import functools
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bert import modeling_bert as bert

import fusedformer as ff
from conformance import kernel_calls
from tiny_models import inputs_for, layers_run, pair, tensors

HEAD = "BertForSequenceClassification"
HEADS = [
    HEAD,
    "MPNetForSequenceClassification",
    "DistilBertForSequenceClassification",
    "ViTForImageClassification",
    "BertForMaskedLM",
    "GPT2LMHeadModel",
    "T5ForConditionalGeneration",
]


@torch.no_grad()
def logits(model):
    return model(**inputs_for(model)).logits


def mixing(function):
    """`function`, disguised as itself, with its first result mixed over all positions."""

    def mix(x):
        return x + x.mean(-2, keepdim=True) if x.is_floating_point() and x.dim() > 1 else x

    @functools.wraps(function)
    def patched(*args, **kwargs):
        out = function(*args, **kwargs)
        if isinstance(out, dict):
            first = next(iter(out))
            out[first] = mix(out[first])
            return out
        if isinstance(out, tuple):
            return mix(out[0]), *out[1:]
        return mix(out) if torch.is_tensor(out) else out

    return patched


def own_methods(cls):
    return [
        name
        for name, value in vars(cls).items()
        if isinstance(value, types.FunctionType) and not name.startswith(("__", "get_", "set_"))
    ]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("fuse_first", [False, True])
def test_a_patch_of_any_method_of_any_class_runs(head, fuse_first):
    fused, stock = pair(head)
    plain = logits(fused)
    for cls in dict.fromkeys(type(module) for module in stock.modules()):
        for name in own_methods(cls):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(cls, name, mixing(getattr(cls, name)))
                model = fused if fuse_first else ff.fuse(copy.deepcopy(stock))
                torch.testing.assert_close(
                    logits(model), logits(stock), rtol=1e-4, atol=1e-4, msg=f"{cls}.{name}"
                )
    with kernel_calls() as calls:
        assert torch.equal(logits(fused), plain)
    assert len(layers_run(calls)) >= 2


@pytest.mark.parametrize("head", HEADS)
def test_a_patch_of_any_method_of_one_instance_runs(head):
    models = pair(head)
    for path, module in models[1].named_modules():
        for name in own_methods(type(module)):
            parts = [model.get_submodule(path) for model in models]
            for part in parts:
                setattr(part, name, types.MethodType(mixing(getattr(type(part), name)), part))
            torch.testing.assert_close(
                *map(logits, models), rtol=1e-4, atol=1e-4, msg=f"{path}.{name}"
            )
            for part in parts:
                delattr(part, name)


def mean_pooler(self, states):
    return self.dense(states.mean(1))


def renamed_layer(self, x, mask=None, *others, position_ids=None, **unused):
    return self.feed_forward_chunk(x + self.attention(x, mask)[0])


def renamed_encoder(self, x, attention_mask, **unused):
    return transformers.modeling_outputs.BaseModelOutputWithPastAndCrossAttentions(x.flip(1))


def everything_visible(**unused):
    return None


def setting(owner, name, make):
    return lambda patch: patch.setattr(owner, name, make(getattr(owner, name)))


PATCHES = {
    "pooler": setting(bert.BertPooler, "forward", lambda _: mean_pooler),
    "layer signature": setting(bert.BertLayer, "forward", lambda _: renamed_layer),
    "encoder signature": setting(bert.BertEncoder, "forward", lambda _: renamed_encoder),
    "__call__": setting(bert.BertSelfOutput, "__call__", mixing),
    "another class's method": setting(nn.LayerNorm, "forward", lambda _: nn.Identity.forward),
    "torch's decorator": setting(
        bert.BertIntermediate, "forward", torch.autocast("cpu", torch.bfloat16)
    ),
    "chunking": setting(bert, "apply_chunking_to_forward", mixing),
    "mask function": setting(bert, "create_bidirectional_mask", lambda _: everything_visible),
    "F.linear": setting(F, "linear", mixing),
    "F.layer_norm": setting(F, "layer_norm", mixing),
    "F.sdpa": setting(F, "scaled_dot_product_attention", mixing),
    "registry": lambda patch: patch.setitem(
        ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", mixing(ALL_ATTENTION_FUNCTIONS["sdpa"])
    ),
    "local registry": lambda patch: patch.setitem(
        ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", mixing(ALL_ATTENTION_FUNCTIONS["sdpa"])
    ),
    "mask registry": lambda patch: patch.setitem(
        ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "sdpa", everything_visible
    ),
}


@pytest.mark.parametrize("name", PATCHES)
@pytest.mark.parametrize("fuse_first", [False, True])
def test_other_kinds_of_patch(name, fuse_first, monkeypatch):
    fused, stock = pair(HEAD)
    before, report = logits(fused), ff.explain(fused)
    if name == "torch's decorator":  # the next product gets bfloat16, and refuses it
        for model in (fused, stock):
            for layer in model.bert.encoder.layer:
                layer.output.dense.register_forward_pre_hook(lambda _, args: args[0].float())
    PATCHES[name](monkeypatch)
    fused = fused if fuse_first else ff.fuse(ff.unfuse(fused))
    assert not torch.allclose(logits(stock), before, atol=1e-4)
    torch.testing.assert_close(logits(fused), logits(stock), rtol=1e-4, atol=1e-4)
    assert ff.explain(fused) != report


def test_explain_names_the_patch(monkeypatch):
    fused, _ = pair(HEAD)
    monkeypatch.setattr(bert.BertSelfOutput, "forward", mixing(bert.BertSelfOutput.forward))
    assert "left to transformers, because BertSelfOutput.forward is replaced" in ff.explain(fused)


def test_a_class_that_borrows_a_name_and_a_module():
    class BertSelfOutput(bert.BertSelfOutput):
        __module__ = bert.__name__
        forward = mixing(bert.BertSelfOutput.forward)

    models = pair(HEAD)
    for model in models:
        model.bert.encoder.layer[0].attention.output.__class__ = BertSelfOutput
    torch.testing.assert_close(*map(logits, models))


def test_a_patch_of_the_fused_class_sees_padded_tokens(monkeypatch):
    def patched_logits(model):
        cls = type(model.bert.encoder.layer[0])
        with monkeypatch.context() as patch:
            patch.setattr(cls, "forward", mixing(cls.forward))
            return logits(model)

    torch.testing.assert_close(*map(patched_logits, pair(HEAD)))


def test_the_function_inside_an_activation():
    models = pair(HEAD)
    for model in models:
        model.bert.encoder.layer[0].intermediate.intermediate_act_fn.act = F.relu
    torch.testing.assert_close(*map(logits, models))


def test_a_patch_after_compiling_is_noticed(monkeypatch):
    fused, stock = pair(HEAD)
    torch.compiler.reset()
    compiled = torch.compile(fused, backend="eager", fullgraph=True)
    inputs = inputs_for(fused)
    with torch.no_grad():
        compiled(**inputs)
        monkeypatch.setattr(bert.BertSelfOutput, "forward", lambda self, x, residual: residual)
        torch.testing.assert_close(compiled(**inputs).logits, logits(stock))


class RoundingWeights(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear:
            args = args[0], (args[1] * 8).round() / 8, *args[2:]
        return function(*args, **(kwargs or {}))


class DoublingProducts(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        return 2 * out if op in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default) else out


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("mode", [RoundingWeights, DoublingProducts])
def test_a_mode_takes_effect(head, mode):
    fused, stock = pair(head)
    before = logits(stock)
    with mode():
        found, expected = logits(fused), logits(stock)
    assert not torch.allclose(expected, before, atol=1e-3)
    assert torch.equal(found, expected)


def test_a_function_mode_takes_effect_in_compiled_code():
    fused, stock = pair(HEAD)
    torch.compiler.reset()
    compiled, inputs = torch.compile(fused, backend="eager"), inputs_for(fused)
    with torch.no_grad():
        compiled(**inputs)
        with RoundingWeights():
            torch.testing.assert_close(compiled(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("head", [HEAD, "GPT2LMHeadModel"])
def test_a_checkpoint_made_under_a_mode_is_recomputed_outside_it(head):
    grads = []
    for model in pair(head):
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(0)
        with torch.overrides.BaseTorchFunctionMode():
            out = model(**inputs_for(model)).logits
        out.square().mean().backward()
        grads.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*grads)


def test_a_default_device_still_gets_the_kernels(no_reference):
    fused, stock = pair(HEAD)
    with kernel_calls() as calls, torch.device("cpu"):
        found = logits(fused)
    assert layers_run(calls) == [12, 3]
    torch.testing.assert_close(found, logits(stock))


@pytest.mark.parametrize("head", HEADS[4:])
def test_flops_are_counted_as_unfused(head):
    counts = []
    for model in pair(head):
        with FlopCounterMode(display=False) as counter:
            tensors(model(**inputs_for(model)))[0].sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_an_exported_model_keeps_the_kernels():
    fused, _ = pair(HEAD)
    program = torch.export.export(fused, (), inputs_for(fused))
    assert "fusedformer.feed_forward" in program.graph_module.code
