"""A model of no family gets the kernels too, and stays what other tools take it for."""

import copy
import pickle
from collections import Counter

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
import torchscript
from conformance import conform_modules, kernel_calls, randomize
from fusedformer.backends import cpu
from unknown_models import WIDTH, Block, CheckpointedAttention

EVERY_KERNEL = {"linear": 4, "attention": 1, "add_norm": 3}


@pytest.fixture(autouse=True)
def _as_on_any_processor(monkeypatch):
    monkeypatch.setattr(cpu, "_HAS_MKL_ON_AVX2", False)


def pair(*args):
    stock = randomize(Block(*args))
    return ff.fuse(copy.deepcopy(stock)), stock


def tokens(samples=64):
    """By default, enough that every kernel pays for its call."""
    return torch.randn(samples, 256, WIDTH, generator=torch.Generator().manual_seed(0))


def run(model, convert=lambda x: x, samples=64):
    return model(convert(tokens(samples)))


def kernels_in(call):
    with kernel_calls() as calls:
        call()
    return Counter(name.removesuffix("_direct") for name, _ in calls)


def test_products_attention_and_norms_run_on_the_kernels(no_reference):
    fused, stock = pair()
    with torch.no_grad():
        assert kernels_in(lambda: run(fused)) == EVERY_KERNEL
        assert not kernels_in(lambda: run(stock))
    found = kernels_in(lambda: run(fused).sum().backward())
    assert (found["attention_backward"], found["add_norm_backward"]) == (1, 3)
    conform_modules(fused, stock, run)
    assert ff.explain(fused).endswith("100% of the weights in products run on fused kernels.")


def test_every_backend_and_dtype(device, dtype):
    x = torch.randn(2, 5, WIDTH).to(device, dtype)
    conform_modules(*(m.to(device, dtype) for m in pair()), lambda model, to: model(to(x)))


def test_a_small_call_with_gradients_is_left_to_torch():
    fused, stock = pair()
    x = torch.randn(1, 3, WIDTH)
    # torch's RMSNorm is several operators, and slower at any size.
    assert kernels_in(lambda: fused(x)) == {"add_norm_forward": 1}
    fused.last = stock.last
    assert torch.equal(fused(x), stock(x))


@pytest.mark.parametrize("trains", [False, True])
def test_a_small_weight_or_many_rows_are_left_to_mkl_on_avx2(monkeypatch, trains):
    def is_ours(rows, outputs):
        layer = ff.fuse(nn.Sequential(nn.Linear(256, outputs)))
        with torch.set_grad_enabled(trains):
            return kernels_in(lambda: layer(torch.randn(rows, 256))) == {"linear": 1}

    assert is_ours(511, 256)
    monkeypatch.setattr(cpu, "_HAS_MKL_ON_AVX2", True)
    assert (is_ours(511, 256), is_ours(511, 257), is_ours(512, 257)) == (False, True, trains)


def test_autocast():
    def in_autocast(model, convert):
        with torch.autocast("cpu", torch.bfloat16):
            return run(model, convert, 8)

    conform_modules(*pair(), in_autocast)


def test_unfuse_and_copies():
    fused, stock = pair()
    with torch.no_grad():
        for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
            assert kernels_in(lambda twin=twin: run(twin)) == EVERY_KERNEL
    assert repr(fused) == repr(stock)
    pairs = zip(ff.unfuse(fused).modules(), stock.modules(), strict=True)
    assert all(type(ours) is type(theirs) for ours, theirs in pairs)


@torch.no_grad()
def test_a_hook_anywhere_sees_what_it_saw_before():
    def observe(model):
        seen = []
        for module in model.modules():
            module.register_forward_hook(lambda _, args, out: seen.append((args, out)))
        run(model, samples=8)
        return seen

    torch.testing.assert_close(*map(observe, pair()))


@torch.no_grad()
@pytest.mark.parametrize("name", ["linear", "layer_norm", "scaled_dot_product_attention"])
def test_a_patched_function_runs_once(name, monkeypatch):
    models, original = pair(), getattr(F, name)
    monkeypatch.setattr(F, name, lambda *args, **kwargs: original(*args, **kwargs) / 2)
    torch.testing.assert_close(*(run(model, samples=8) for model in models))


def test_flops_are_counted_as_before():
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            run(model, samples=8)
        return counter.get_total_flops()

    fused, stock = map(flops, pair())
    assert fused == stock > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fuse_first", [False, True])
@torch.no_grad()
def test_quantize_dynamic_finds_every_linear(fuse_first):
    fused, stock = pair()
    found, expected = (
        torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
        for model in (fused if fuse_first else stock, stock)
    )
    found = found if fuse_first else ff.fuse(found)
    assert repr(found) == repr(expected)
    assert repr(found).count("DynamicQuantizedLinear") == 4
    # A rounding difference can move a value to the next of 256 levels.
    torch.testing.assert_close(run(found), run(expected), rtol=0, atol=0.1)


class Halved(torch.Tensor):
    """A weight that decides what its product is, as torchao's do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not F.linear:
            return super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {}) / 2


@pytest.mark.parametrize("fuse_first", [False, True])
@torch.no_grad()
def test_a_weight_of_another_class_decides_for_itself(fuse_first):
    fused, stock = pair()
    for model in (fused if fuse_first else ff.unfuse(fused), stock):
        model.attention.qkv.weight = nn.Parameter(model.attention.qkv.weight.as_subclass(Halved))
    fused = fused if fuse_first else ff.fuse(fused)
    torch.testing.assert_close(run(fused), run(stock))
    assert "attention.qkv: its weight is a Halved" in ff.explain(fused)


@pytest.mark.parametrize("fuse_first", [False, True])
def test_lora(fuse_first):
    def adapt(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(target_modules=["qkv", "mlp.0"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    fused, stock = pair()
    fused, stock = adapt(fused) if fuse_first else ff.fuse(adapt(ff.unfuse(fused))), adapt(stock)
    assert kernels_in(lambda: run(fused))["linear"] >= 4
    conform_modules(fused, stock, run)
    torch.testing.assert_close(*(run(model.merge_and_unload()) for model in (fused, stock)))


def test_weight_norm_and_pruning():
    def adapt(model):
        nn.utils.parametrizations.weight_norm(model.attention.qkv)
        prune.l1_unstructured(model.mlp[0], "weight", 0.5)
        return model

    torch.testing.assert_close(*(run(adapt(model)) for model in pair()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        torchscript.script,
        torch.fx.symbolic_trace,
        lambda model: torchscript.trace(model, tokens(8)),
        lambda model: torch.export.export(model, (tokens(8),)).module(),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    ],
    ids=["script", "fx", "trace", "export", "compile"],
)
def test_tracers(convert):
    fused, stock = pair()
    torch.compiler.reset()
    torch.testing.assert_close(run(convert(fused), samples=8), run(stock, samples=8))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_inside_an_attention(is_reentrant, monkeypatch):
    monkeypatch.setattr(CheckpointedAttention, "is_reentrant", is_reentrant)
    conform_modules(*pair(CheckpointedAttention), run)


def test_an_error_is_torchs_and_leaves_no_mode_behind():
    fused, _ = pair()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fused.attention(torch.randn(64, 256, WIDTH + 1))
    assert not torch.overrides._get_current_function_mode_stack()
