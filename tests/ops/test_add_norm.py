from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eager
import fusedformer as ff
from conformance import (
    FASTEST_CPU,
    arrange,
    assert_same_answer,
    conform,
    heavy,
    layouts,
    skip_on_torch,
)


def check(name, *inputs, layout="contiguous", frozen=(), **options):
    inputs = inputs if name == "add_layer_norm" else inputs[:3]
    fused, plain = (partial(getattr(ops, name), **options) for ops in (ff, eager))
    conform(fused, plain, *inputs, layout=layout, frozen=frozen)


both = pytest.mark.parametrize("name", ["add_layer_norm", "add_rms_norm"])


@both
@pytest.mark.parametrize(
    "shape",
    [(7,), (5, 7), (2, 3, 769), (3, 20_000), (300, 768), heavy((65_536, 8)), (0, 8), (2, 0, 8)],
)
def test_shapes(randn, name, shape):
    check(name, randn(*shape), randn(*shape), randn(shape[-1]), randn(shape[-1]))


def test_width_one_gives_the_bias_and_no_gradient(randn):
    skip_on_torch("leaves rounding in a gradient of zero")
    x, weight, bias = randn(5, 1).requires_grad_(), randn(1), randn(1)
    out = ff.add_layer_norm(x, randn(5, 1), weight, bias)
    out.backward(randn(5, 1))
    assert torch.equal(out, bias.expand(5, 1))
    assert not x.grad.any()


@both
@given(data=st.data())
def test_any_layout_and_option(randn, name, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    shape = (*draw(st.lists(st.integers(1, 9), max_size=3)), draw(st.integers(6, 140)))

    def optional(*shape):
        return arrange(randn(*shape), draw(layouts)) if draw(st.booleans()) else None

    x = arrange(randn(*shape), draw(layouts) if len(shape) > 1 else "sliced")
    check(
        name,
        x,
        optional(*shape),
        optional(shape[-1]),
        optional(shape[-1]),
        layout=draw(layouts) if len(shape) > 1 else "sliced",
        frozen=draw(st.sets(st.integers(0, 3), max_size=3)),
        eps=draw(st.sampled_from([1e-12, 1e-5, 0.1])),
        dropout_p=draw(st.sampled_from([0.0, 0.1])),
        return_sum=draw(st.booleans()),
    )


@both
def test_a_broadcast_residual(randn, name):
    check(name, randn(3, 5, 32), randn(5, 32), randn(32), randn(32), return_sum=True)


@both
def test_x_is_the_residual(randn, name):
    conform(lambda x: getattr(ff, name)(x, x), lambda x: getattr(eager, name)(x, x), randn(6, 40))


def test_only_the_sum_is_used(randn):
    def sum_of(ops):
        return lambda x, r: ops.add_layer_norm(x, r, dropout_p=0.2, return_sum=True)[1]

    conform(sum_of(ff), sum_of(eager), randn(6, 40), randn(6, 40))


@pytest.mark.parametrize("residual_dtype", [torch.float32, None])
def test_float32_weights_and_residual_with_any_input(randn, residual_dtype):
    residual = randn(9, 48).to(residual_dtype)
    check(
        "add_layer_norm",
        randn(9, 48),
        residual,
        randn(48).float(),
        randn(48).float(),
        return_sum=True,
    )


def test_a_large_mean_leaves_variance_one(device):
    x = torch.randn(16, 768, device=device) + 2000
    check("add_layer_norm", x, None)
    variance = ff.add_layer_norm(x, None).double().var(-1, correction=0)
    assert (variance - 1).abs().max() < 1e-4


@pytest.mark.parametrize("width", [7, 768, 769])
def test_a_constant_row_gives_exactly_the_bias(randn, width):
    skip_on_torch("magnifies the rounding of a constant row's mean")
    x, bias = randn(20, 1, scale=100).repeat(1, width), randn(width)
    assert torch.equal(ff.add_layer_norm(x, x, randn(width), bias, eps=1e-12), bias.expand_as(x))


@pytest.mark.parametrize("device", [FASTEST_CPU, "triton-gpu", "cuda-gpu"], indirect=True)
def test_weight_gradients_have_the_same_bits_every_time(device):
    x, grad = torch.randn(2, 8192, 2048, device=device)
    parameters = [torch.randn(2048, device=device, requires_grad=True) for _ in range(2)]
    out = ff.add_layer_norm(x, None, *parameters)
    first = torch.autograd.grad(out, parameters, grad, retain_graph=True)
    for _ in range(100):
        assert all(
            map(torch.equal, first, torch.autograd.grad(out, parameters, grad, retain_graph=True))
        )


@pytest.mark.parametrize("outlier", [0, -1])
def test_an_outlier_at_either_end_does_not_round_the_other_channels(device, outlier):
    x = torch.randn(16, 768, device=device)
    x[:, outlier] = 1000
    others = torch.arange(768, device=device) != outlier % 768
    exact, rounded = (torch.layer_norm(y, (768,))[:, others] for y in (x.double(), x))
    assert_same_answer(ff.add_layer_norm(x, None, None, None)[:, others], rounded, exact)
