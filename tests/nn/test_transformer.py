import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fusedformer as ff
from conformance import conform_modules, heavy, kernel_calls, plain_torch, randomize
from drop_ins import as_float, check, padding, pair

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:Support for mismatched",
        "ignore:enable_nested_tensor",
        "ignore:The PyTorch API of nested",
    ),
]

CONSTRUCTORS = {
    "LayerNorm": lambda source: source.LayerNorm((3, 8)),
    "MultiheadAttention": lambda source: source.MultiheadAttention(16, 2, add_bias_kv=True, kdim=8),
    "TransformerEncoderLayer": lambda source: source.TransformerEncoderLayer(16, 2, 24),
    "TransformerDecoderLayer": lambda source: source.TransformerDecoderLayer(16, 2, 24, bias=False),
    "TransformerEncoder": lambda source: source.TransformerEncoder(
        source.TransformerEncoderLayer(16, 2, 24), 2
    ),
    "TransformerDecoder": lambda source: source.TransformerDecoder(
        source.TransformerDecoderLayer(16, 2, 24), 2
    ),
    "Transformer": lambda source: source.Transformer(16, 2, 2, 2, 24),
}


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_the_same_seed_gives_the_same_state_and_signatures(name):
    states = []
    for source in (ff.nn, nn):
        torch.manual_seed(5)
        states.append(CONSTRUCTORS[name](source).state_dict())
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*states, rtol=0, atol=0)

    def positional(function):
        return [
            (p.name, p.default)
            for p in inspect.signature(function).parameters.values()
            if p.kind != p.KEYWORD_ONLY
        ]

    for method in ("__init__", "forward"):
        assert positional(getattr(getattr(ff.nn, name), method)) == positional(
            getattr(getattr(nn, name), method)
        )


def layer_options(draw):
    return {
        "dropout": 0.0,
        "activation": draw(st.sampled_from(["relu", "gelu", F.silu, F.softplus])),
        "layer_norm_eps": draw(st.sampled_from([1e-5, 0.1])),
        "batch_first": draw(st.booleans()),
        "norm_first": draw(st.booleans()),
        "bias": draw(st.booleans()),
    }


def masks(draw, queries, keys, batched):
    causal, pads = torch.ones(queries, keys, dtype=torch.bool).triu(1), padding([keys, keys - 3, 1])
    pads = pads if batched else pads[1]
    mask = draw(st.sampled_from([None, causal, as_float(causal), torch.randn(queries, keys)]))
    hint = mask is not None and bool((mask[0, 1] == 1) | mask[0, 1].isinf()) and draw(st.booleans())
    return mask, draw(st.sampled_from([None, pads, as_float(pads) + torch.randn(pads.shape)])), hint


@settings(max_examples=60)
@pytest.mark.parametrize(
    "name", ["TransformerEncoderLayer", "TransformerDecoderLayer", "Transformer"]
)
@given(data=st.data())
def test_any_constructor_and_forward_argument(name, no_reference, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    options, batched = layer_options(draw), draw(st.booleans())
    modules = pair(
        name,
        32,
        4,
        dim_feedforward=40,
        **options,
        **({"num_encoder_layers": 2, "num_decoder_layers": 1} if name == "Transformer" else {}),
    )

    def tokens(length):
        x = torch.randn(3, length, 32)
        return x[0] if not batched else x if options["batch_first"] else x.transpose(0, 1)

    source, target = tokens(11), tokens(6)
    src, tgt, memory = (masks(draw, *sizes, batched) for sizes in ((11, 11), (6, 6), (6, 11)))
    with plain_torch():
        if name == "TransformerEncoderLayer":
            check(*modules, source, *src)
        elif name == "TransformerDecoderLayer":
            check(
                *modules,
                target,
                source,
                *(x for both in zip(tgt, memory, strict=True) for x in both),
            )
        else:
            check(
                *modules,
                source,
                target,
                *(x for three in zip(src, tgt, memory, strict=True) for x in three),
            )


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (2, 21), heavy((13, 150)), heavy((1, 1700))])
def test_the_one_call_layer_on_every_backend(device, dtype, shape, norm_first):
    fused, stock = pair(
        "TransformerEncoderLayer",
        40,
        2,
        72,
        batch_first=True,
        norm_first=norm_first,
        activation="gelu",
        dtype=dtype,
    )
    fused.to(device), stock.to(device)
    x, pads = torch.randn(*shape, 40).to(device, dtype), torch.rand(shape, device=device) < 0.2
    pads[:, 0] = False
    with torch.no_grad():
        assert fused.eval()(x[:0]).shape == x[:0].shape
        conform_modules(
            fused.eval(), stock.eval(), lambda module, convert: module(convert(x), None, pads)
        )


def encoders(**options):
    stock = randomize(
        nn.TransformerEncoder(
            nn.TransformerEncoderLayer(32, 4, 40, 0.0, **options), 2, nn.LayerNorm(32)
        )
    )
    return ff.fuse(copy.deepcopy(stock)).eval(), stock.eval()


@pytest.mark.parametrize("side", ["right", "left"])
@torch.no_grad()
def test_padded_positions_are_what_torch_returns(side):
    fused, stock = encoders(batch_first=True)
    x, pads = torch.randn(3, 9, 32), padding([7, 2, 5], 9)
    pads = pads.flip(1) if side == "left" else pads
    with kernel_calls() as calls:
        out = fused(x, src_key_padding_mask=pads)
    torch.testing.assert_close(out, stock(x, src_key_padding_mask=pads))
    assert calls[0] == ("layer", (1, 14, 32) if side == "right" else (3, 9, 32))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_skip_padding_in_training(batch_first, hooked):
    fused, stock = encoders(batch_first=batch_first, norm_first=True)
    ff.fuse(fused, skip_padding=True).train()
    shapes = []
    if hooked:
        fused.layers[1].linear1.register_forward_hook(lambda _, args, out: shapes.append(out.shape))
    fused.norm = stock.norm = None
    x, pads = torch.randn(4, 4, 32), padding([3, 0, 4, 1]).roll(1, 1)
    real = ~pads if batch_first else ~pads.T
    with kernel_calls() as calls:
        assert not fused(x, src_key_padding_mask=pads)[~real].any()
    assert shapes == [(4, 4, 40)] if hooked else calls[0][1] == (1, 8, 32)
    pads[1, 0] = False  # torch's gradients are NaN for an empty sample
    conform_modules(
        fused,
        stock.train(),
        lambda module, convert: module(convert(x), src_key_padding_mask=pads)[real],
    )


def test_an_activation_module_is_honoured_by_new_modules_and_fuse_keeps_what_ran():
    options = {"dropout": 0.0, "activation": nn.GELU(approximate="tanh")}
    fused, stock = pair("Transformer", 16, 2, 1, 1, 24, **options)
    inputs = torch.randn(5, 2, 16), torch.randn(4, 2, 16)
    check(ff.fuse(copy.deepcopy(stock)), stock, *inputs)

    stacked = ff.nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 24, **options), 2)
    for decoder in (fused.decoder, copy.deepcopy(fused).decoder, stacked):
        assert isinstance(decoder.layers[0].activation, nn.GELU)
    stock.decoder.layers[0].__dict__["activation"] = lambda x: F.gelu(x, approximate="tanh")
    check(fused, stock, *inputs)


def test_fuse_converts_stock_modules_anywhere_and_unfuse_restores_them():
    class Custom(nn.TransformerEncoderLayer):
        pass

    model = nn.ModuleDict(
        {
            "stock": nn.Transformer(16, 2, 1, 1, 24),
            "custom": Custom(16, 2),
            "ours": ff.nn.MultiheadAttention(8, 2),
        }
    )
    before, parameters = [type(m) for m in model.modules()], list(model.parameters())
    assert ff.fuse(model) is model
    assert type(model.stock.decoder.layers[0]) is ff.nn.TransformerDecoderLayer
    assert type(model.custom) is Custom
    assert "custom: not fused, because its class is a subclass" in ff.explain(model)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert type(pickle.loads(pickle.dumps(model.stock)).encoder) is ff.nn.TransformerEncoder
    assert [type(m) for m in ff.unfuse(model).modules()] == before


@pytest.mark.parametrize(
    "part", ["self_attn", "linear1", "dropout", "linear2", "dropout1", "dropout2", "norm1", "norm2"]
)
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_hook_on_any_part_runs(part, norm_first):
    modules = pair("TransformerEncoderLayer", 16, 2, 24, 0.0, norm_first=norm_first)
    for module in modules:
        getattr(module, part).register_forward_hook(
            lambda _, args, out: (2 * out[0], None) if isinstance(out, tuple) else 2 * out
        )
    check(*modules, torch.randn(5, 2, 16))


def test_a_subclass_that_overrides_a_block_is_obeyed():
    class NoFeedForward(ff.nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return 0 * x

    layer = NoFeedForward(16, 2, 24)
    layer(torch.randn(5, 2, 16)).square().sum().backward()
    assert layer.linear1.weight.grad is None


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("part", ["dropout", "dropout1", "dropout2", "dropout3"])
def test_each_dropout_is_in_its_place(part, norm_first):
    modules = pair("TransformerDecoderLayer", 16, 2, 24, 0.0, norm_first=norm_first)
    for module in modules:
        getattr(module, part).p = 1.0
    check(*modules, torch.randn(5, 2, 16), torch.randn(7, 2, 16))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_output_may_be_changed_in_place(norm_first):
    layer = ff.nn.TransformerEncoderLayer(16, 2, 24, dropout=0.1, norm_first=norm_first)
    layer(torch.randn(5, 2, 16)).relu_().sum().backward()
    assert layer.linear1.weight.grad.any()


def test_compile_and_export():
    model = ff.nn.Transformer(16, 2, 1, 1, 24, 0.0, batch_first=True)
    inputs = torch.randn(3, 7, 16), torch.randn(3, 5, 16)
    options = {
        "src_key_padding_mask": padding([7, 2, 4]),
        "tgt_mask": model.generate_square_subsequent_mask(5),
    }
    expected = model(*inputs, **options)
    torch.testing.assert_close(
        torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")(*inputs, **options),
        expected,
    )
    torch.testing.assert_close(
        torch.export.export(model, inputs, options).module()(*inputs, **options), expected
    )
    with torch.no_grad():
        compiled = torch.compile(model.eval(), fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(*inputs, **options), expected)
