"""A fused model is still the user's model: its weights, hooks, adapters and checkpoints."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import safetensors.torch
import torch
from torch import nn
from transformers.models.bert import modeling_bert

import fusedformer as ff
from conformance import conform_modules, kernel_calls
from tiny_bert import MASKS, batch, pair, tokens_computed

HEAD = "BertForSequenceClassification"


def logits(model, convert=None):
    return model(**batch()).logits


def assert_fused_and_equal(fused, stock):
    with kernel_calls() as calls:
        torch.testing.assert_close(logits(fused), logits(stock))
    assert tokens_computed(calls) == 12


def test_fuse_and_unfuse_keep_parameters_names_and_classes():
    _, model = pair(HEAD)

    def identity():
        parameters = [(name, id(p), p.data_ptr()) for name, p in model.named_parameters()]
        modules = [(name, id(m), type(m).__name__) for name, m in model.named_modules()]
        return (
            parameters,
            modules,
            list(model.state_dict()),
            inspect.signature(model.forward),
            list(model.buffers()),
        )

    def state():
        return [(type(m), set(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]

    before, unfused, forward = identity(), state(), modeling_bert.BertLayer.forward
    assert ff.fuse(ff.fuse(model)) is model
    assert identity() == before
    assert modeling_bert.BertLayer.forward is forward
    assert ff.unfuse(model) is model
    assert state() == unfused
    with kernel_calls() as calls:
        logits(model)
    assert not calls


@pytest.mark.parametrize("change", ["optimizer", "load_state_dict", "data", "assign", "dtype"])
def test_new_weights_are_used(change):
    models, other = pair(HEAD), pair(HEAD)[1].state_dict()
    with torch.no_grad():
        before = logits(models[0])
    for model in models:
        if change == "optimizer":
            logits(model).sum().backward()
            torch.optim.SGD(model.parameters(), 0.01).step()
        elif change == "data":
            model.bert.encoder.layer[0].attention.self.value.weight.data.mul_(2)
        elif change == "dtype":
            model.double()
        else:
            model.load_state_dict(other, assign=change == "assign")
    with torch.no_grad():
        torch.testing.assert_close(*map(logits, models))
        assert not torch.equal(logits(models[0]), before)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_is_fused_and_uses_its_own_weights(duplicate):
    fused, stock = pair(HEAD)
    twin = duplicate(fused)
    for parameter in fused.parameters():
        parameter.data.zero_()
    assert_fused_and_equal(twin, stock)
    assert type(ff.unfuse(twin).bert.encoder) is modeling_bert.BertEncoder


def test_a_data_parallel_replica_uses_its_own_weights():
    (fused, _), (_, other) = pair(HEAD), pair(HEAD)

    def replicate(module, weights):  # what DataParallel does, less the copying between GPUs
        replica = module._replicate_for_data_parallel()
        for name, child in module.named_children():
            replica._modules[name] = replicate(child, getattr(weights, name))
        for name, parameter in weights.named_parameters(recurse=False):
            setattr(replica, name, parameter.clone())
        return replica

    assert_fused_and_equal(replicate(fused, other), other)


def test_checkpoints_load_into_a_stock_model(tmp_path):
    fused, stock = pair(HEAD)
    fused.save_pretrained(tmp_path)
    assert "fusedformer" not in (tmp_path / "config.json").read_text()
    assert torch.equal(logits(type(stock).from_pretrained(tmp_path)), logits(stock))
    safetensors.torch.save_model(fused, tmp_path / "whole.safetensors")
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "whole.safetensors"), stock.state_dict()
    )


def test_deleting_the_model_frees_it_without_the_garbage_collector():
    fused, _ = pair(HEAD)
    logits(fused)
    weight = weakref.ref(fused.bert.encoder.layer[0].output.dense.weight)
    gc.disable()
    try:
        del fused
        assert weight() is None
    finally:
        gc.enable()


@torch.no_grad()
def test_threads_share_one_model():
    fused, stock = pair(HEAD)
    jobs = [(kind, base) for kind in MASKS for base in (False, True)] * 5

    def run(model, kind, base):
        with torch.no_grad():
            return (model.bert if base else model)(**batch(kind))[0]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: run(fused, *job), jobs))
    torch.testing.assert_close(found, [run(stock, *job) for job in jobs])


HOOKABLE = [
    name
    for name, _ in pair(HEAD)[1].named_modules()
    if not name.endswith(("layer", "self.dropout"))
]


@pytest.mark.parametrize(
    "path", [name for name in HOOKABLE if "layer.0" not in name and "layer.2" not in name]
)
def test_a_hook_anywhere_sees_what_it_saw_before(path):
    def observe(model):
        seen = []
        model.get_submodule(path).register_forward_hook(
            lambda _, args, out: seen.append(out if torch.is_tensor(out) else out[0])
        )
        with torch.no_grad():
            return logits(model), seen

    fused, stock = map(observe, pair(HEAD))
    assert len(fused[1]) == 1
    torch.testing.assert_close(fused, stock)


def test_global_and_backward_hooks_run():
    counts = []
    for model in pair(HEAD):
        seen = []
        with nn.modules.module.register_module_forward_hook(
            lambda module, *_, seen=seen: seen.append(type(module).__name__)
        ):
            logits(model)
        dense = model.bert.encoder.layer[1].output.dense
        dense.register_full_backward_hook(
            lambda _, inputs, outputs, seen=seen: seen.append(outputs[0].shape)
        )
        logits(model).sum().backward()
        counts.append(seen)
    assert counts[0] == counts[1]


def add_lora(model):
    torch.manual_seed(2)
    config = peft.LoraConfig(
        r=2, target_modules=["query", "value", "intermediate.dense"], init_lora_weights=False
    )
    return peft.inject_adapter_in_model(config, model)


def add_weight_norm(model):
    nn.utils.parametrizations.weight_norm(model.bert.encoder.layer[1].attention.self.key)
    return model


@pytest.mark.parametrize("adapt", [add_lora, add_weight_norm])
@pytest.mark.parametrize("fuse_first", [False, True])
def test_adapters_run_and_train(adapt, fuse_first):
    fused, stock = pair(HEAD)
    fused = adapt(fused) if fuse_first else ff.fuse(adapt(ff.unfuse(fused)))
    conform_modules(fused, adapt(stock), logits)
    assert ("fused around calls to" in ff.explain(fused)) == (adapt is add_weight_norm)
    if adapt is add_lora:
        assert_fused_and_equal(fused, stock)


def test_pefts_wrapper_keeps_the_padding_skip():
    def wrapped(model):
        torch.manual_seed(2)
        return peft.get_peft_model(
            model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
        )

    assert_fused_and_equal(*map(wrapped, pair(HEAD)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fuse_first", [False, True])
def test_quantized_linears_run(fuse_first):
    fused, stock = pair(HEAD)
    fused, stock = (
        torch.ao.quantization.quantize_dynamic(m, {nn.Linear})
        for m in (fused if fuse_first else stock, stock)
    )
    # A rounding difference can move a value to the next of 256 levels.
    torch.testing.assert_close(
        logits(fused if fuse_first else ff.fuse(fused)), logits(stock), rtol=0, atol=0.03
    )


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("fuse_first", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients_in_less_memory(use_reentrant, fuse_first):
    plain, model = pair(HEAD, hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2)
    if fuse_first:
        ff.fuse(model)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    if not fuse_first:
        ff.fuse(model)

    def step(model):
        torch.manual_seed(1)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: (saved.append(x.numel()), x)[1], lambda x: x
        ):
            loss = logits(model.train()).square().sum()
        loss.backward()
        return [p.grad for p in model.parameters()], sum(saved)

    (grads, memory), (expected, plain_memory) = step(model), step(plain)
    torch.testing.assert_close(grads, expected)
    assert memory < plain_memory / 3


def test_an_unknown_subclass_is_left_alone():
    class Doubling(modeling_bert.BertLayer):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    models = pair(HEAD)
    for model in models:
        ff.unfuse(model).bert.encoder.layer[1].__class__ = Doubling
    conform_modules(ff.fuse(models[0]), models[1], logits)
    assert "layer.1: not fused, because its class" in ff.explain(models[0])
    assert "padding is computed, because layer 1 is not fully fused" in ff.explain(models[0])


def test_a_new_keyword_in_transformers_leaves_the_layer_unfused(monkeypatch):
    forward = modeling_bert.BertSelfAttention.forward

    def upgraded(self, hidden_states, temperature=2.0, **kwargs):
        return forward(self, hidden_states * temperature, **kwargs)

    monkeypatch.setattr(modeling_bert.BertSelfAttention, "forward", upgraded)
    fused, stock = pair(HEAD)
    assert torch.equal(logits(fused), logits(stock))
    assert "unknown parameter 'temperature'" in ff.explain(fused)


def test_explain():
    fused, stock = pair(HEAD)
    assert ff.explain(fused).splitlines() == [
        "BertForSequenceClassification: torch.float32 on cpu uses the cpu backend",
        "  bert.embeddings.LayerNorm: fused",
        "  bert.encoder: padding is skipped: its head reads only some of the real tokens",
        "  bert.encoder.layer.* (3): fused",
        "  bert.pooler.dense: fused",
        "  classifier: fused",
        "100% of the weights in products run on fused kernels.",
    ]
    assert "call ff.fuse(model)" in ff.explain(stock)
    assert "padding is computed, because the caller can see it" in ff.explain(fused.bert)


def test_bad_arguments():
    with pytest.warns(UserWarning, match="nothing to fuse in Conv1d: it has no linear layer"):
        ff.fuse(nn.Conv1d(2, 2, 1))
    with pytest.raises(TypeError, match="but is a str"):
        ff.fuse("bert-base-uncased")
    with pytest.raises(ValueError, match="skip_padding must be True, False or None"):
        ff.fuse(pair()[1], skip_padding="yes")
