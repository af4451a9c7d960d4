"""Patches, modes, tracers and odd arguments, on `ff.nn` and on fused torch modules."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
import torchscript
from conformance import kernel_calls, randomize
from drop_ins import padding

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = torch.randn(3, 5, 16), torch.randn(3, 4, 16)
OPTIONS = {"dim_feedforward": 24, "dropout": 0.0, "batch_first": True}
MODULES = {
    "LayerNorm": (lambda s: s.LayerNorm(16), (X,)),
    "MultiheadAttention": (lambda s: s.MultiheadAttention(16, 2, batch_first=True), (X, Y, Y)),
    "EncoderLayer": (lambda s: s.TransformerEncoderLayer(16, 2, **OPTIONS), (X,)),
    "DecoderLayer": (lambda s: s.TransformerDecoderLayer(16, 2, **OPTIONS), (X, Y)),
    "Encoder": (
        lambda s: s.TransformerEncoder(s.TransformerEncoderLayer(16, 2, **OPTIONS), 2),
        (X,),
    ),
    "Decoder": (
        lambda s: s.TransformerDecoder(s.TransformerDecoderLayer(16, 2, **OPTIONS), 2),
        (X, Y),
    ),
    "Transformer": (lambda s: s.Transformer(16, 2, 1, 1, **OPTIONS), (X, Y)),
}
BLOCKS = {
    "AddLayerNorm": (lambda: ff.nn.AddLayerNorm(16), (X, X.flip(0))),
    "FeedForward": (lambda: ff.nn.FeedForward(16, activation="gelu_tanh"), (X,)),
    "gated": (lambda: ff.nn.FeedForward(16, activation="silu", gated=True), (X,)),
    "sinusoids": (lambda: ff.nn.PositionalEncoding(16), (X,)),
    "learned": (lambda: ff.nn.PositionalEncoding(16, learned=True, batch_first=True), (X,)),
}


@pytest.fixture(autouse=True)
def _even_for_small_norms(monkeypatch):
    monkeypatch.setattr("fusedformer.ops.add_norm._LEAST_ON_A_CPU", (0, 0))


class One(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


class Two(One):
    def forward(self, x, y):
        return self.inner(x, y)


class Three(One):
    def forward(self, x, y, z):
        return self.inner(x, y, z)


def contained(module, inputs):
    return (One, Two, Three)[len(inputs) - 1](module)


@pytest.fixture(params=MODULES)
def case(request):
    make, inputs = MODULES[request.param]
    stock, ours = randomize(make(nn)), make(ff.nn)
    ours.load_state_dict(stock.state_dict())
    return ours, stock, inputs


def test_symbolic_trace_keeps_the_module(case):
    ours, stock, inputs = case
    traced, expected = (torch.fx.symbolic_trace(contained(m, inputs)) for m in (ours, stock))
    assert traced.code == expected.code
    with kernel_calls() as calls:
        torch.testing.assert_close(traced(*inputs), stock(*inputs))
    assert calls


@pytest.mark.parametrize("is_contained", [False, True])
def test_script(case, is_contained):
    ours, stock, inputs = case
    scripted = torchscript.script(contained(ours, inputs) if is_contained else ours)
    torch.testing.assert_close(scripted(*inputs), stock(*inputs))
    assert [p.data_ptr() for p in scripted.parameters()] == [
        p.data_ptr() for p in ours.parameters()
    ]
    with kernel_calls() as calls:
        ours(*inputs)
    assert calls


@pytest.mark.parametrize("name", BLOCKS)
def test_our_own_blocks_trace_and_script(name):
    make, inputs = BLOCKS[name]
    model = contained(randomize(make()), inputs)
    expected = model(*inputs)
    for convert in (torch.fx.symbolic_trace, torchscript.script, lambda model: model):
        torch.testing.assert_close(convert(model)(*inputs), expected)


@pytest.mark.parametrize(
    "module", [ff.nn.LayerNorm(16), ff.nn.AddLayerNorm(16), ff.nn.FeedForward(16)]
)
def test_symbolic_trace_of_the_module_itself(module):
    torch.testing.assert_close(torch.fx.symbolic_trace(module)(X), module(X))


def test_symbolic_trace_of_ops():
    def function(x, weight):
        return ff.attention(x, x, ff.linear(x, weight, activation="gelu"), is_causal=True)

    weight = torch.randn(16, 16)
    assert torch.equal(torch.fx.symbolic_trace(function)(X, weight), function(X, weight))


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        out = function(*(x.clone().requires_grad_() for x in inputs))
        (out[0] if isinstance(out, tuple) else out).sum().backward()
    return counter.get_total_flops()


def test_flops_of_modules(case):
    ours, stock, inputs = case
    assert flops(ours, *inputs) == flops(stock, *inputs)


def test_flops_of_ops_and_blocks():
    weight = torch.randn(7, 16)
    assert flops(ff.linear, X, weight) == flops(F.linear, X, weight) == 3 * 2 * 15 * 16 * 7
    assert flops(ff.nn.FeedForward(16, 24), X) == 3 * 2 * 2 * 15 * 16 * 24


class Doubling(TorchFunctionMode):
    WATCHED = (
        F.linear,
        F.layer_norm,
        F.multi_head_attention_forward,
        F.scaled_dot_product_attention,
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in self.WATCHED:
            args = args[0].square(), *args[1:]
        return function(*args, **(kwargs or {}))


def test_a_function_mode_takes_effect_in_modules(case):
    ours, stock, inputs = case
    with Doubling():
        torch.testing.assert_close(ours(*inputs), stock(*inputs), rtol=0, atol=0)


def test_a_function_mode_takes_effect_in_ops():
    weight = torch.randn(7, 16)
    with Doubling():
        assert torch.equal(ff.linear(X, weight), F.linear(X, weight))
        assert torch.equal(ff.attention(X, Y, Y), F.scaled_dot_product_attention(X, Y, Y))


def mixing(method):
    def patched(*args, **kwargs):
        out = method(*args, **kwargs)
        first = out[0] if isinstance(out, tuple) else out
        first = first + first.mean(1, keepdim=True)
        return (first, *out[1:]) if isinstance(out, tuple) else first

    return patched


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize("fuse_first", [False, True])
def test_a_patch_of_any_method_runs(on_class, fuse_first, monkeypatch):
    stock = randomize(nn.Transformer(16, 2, 1, 1, **OPTIONS))
    for path, module in stock.named_modules():
        for name in {"forward", "_sa_block", "_mha_block", "_ff_block"} & vars(type(module)).keys():
            models = [copy.deepcopy(stock), copy.deepcopy(stock)]
            if fuse_first:
                ff.fuse(models[0])
            with monkeypatch.context() as patch:
                for owner in (
                    [type(module)] if on_class else (m.get_submodule(path) for m in models)
                ):
                    patch.setattr(owner, name, mixing(getattr(owner, name)))
                fused = models[0] if fuse_first else ff.fuse(models[0])
                torch.testing.assert_close(fused(X, Y), models[1](X, Y), msg=f"{path}.{name}")


def test_a_patched_sdpa_runs(case, monkeypatch):
    ours, stock, inputs = case
    monkeypatch.setattr(F, "scaled_dot_product_attention", mixing(F.scaled_dot_product_attention))
    torch.testing.assert_close(ours(*inputs), stock(*inputs))


def test_another_attention_module_gets_the_masks_and_flags_that_torch_gives():
    def arguments(model):
        seen = []
        for part in model.modules():
            if isinstance(part, nn.MultiheadAttention):
                part.register_forward_pre_hook(lambda _, x, kw: seen.append(kw), with_kwargs=True)
        causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
        model(X, X, causal, causal, src_key_padding_mask=padding([5, 2, 3]))
        return seen

    stock = nn.Transformer(16, 2, 1, 1, **OPTIONS)
    torch.testing.assert_close(arguments(ff.fuse(copy.deepcopy(stock))), arguments(stock))


def test_a_subclass_that_calls_our_forward_stays_fused():
    class Scaled(ff.nn.TransformerEncoderLayer):
        def forward(self, x):
            return 2 * super().forward(x)

    with kernel_calls() as calls:
        Scaled(16, 2, 24)(X)
    assert "feed_forward" in dict(calls)


@pytest.mark.parametrize("value", [-1e9, -1e4, torch.finfo(torch.float32).min, -torch.inf, 1.0])
@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_finite_padding_in_inference(value, side):
    stock = randomize(MODULES["Encoder"][0](nn)).eval()
    pads = padding([5, 2, 3]).flip(1) if side == "left" else padding([5, 2, 3])
    mask = torch.zeros(pads.shape).masked_fill(pads, value)
    if (value, side) == (1.0, "left"):
        stock.train()  # torch's fast path would not add it
    found = ff.fuse(copy.deepcopy(stock)).eval()(X, src_key_padding_mask=mask)
    torch.testing.assert_close(found, stock(X, src_key_padding_mask=mask))


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_negative_eps(needs_gradients):
    with torch.set_grad_enabled(needs_gradients):
        torch.testing.assert_close(ff.nn.LayerNorm(16, -1e-3)(X), nn.LayerNorm(16, -1e-3)(X))
