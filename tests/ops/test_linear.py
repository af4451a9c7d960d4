from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eager
import fusedformer as ff
from conformance import arrange, conform, heavy, layouts


def check(x, weight, bias=None, activation=None, **options):
    conform(
        partial(ff.linear, activation=activation),
        partial(eager.linear, activation=activation),
        x,
        weight,
        bias,
        **options,
    )


@pytest.mark.parametrize("weight_layout", ["contiguous", "transposed"])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [
        (1, 1, 1),
        (3, 7, 769),
        (2, 20_000, 7),
        (17, 3072, 100),
        (230, 1100, 150),
        (900, 64, 70),
        heavy(65_536, 4, 3),
        (0, 5, 4),
        (3, 0, 4),
        (3, 5, 0),
    ],
)
def test_sizes(randn, tokens, inputs, outputs, weight_layout):
    weight = randn(outputs, inputs, scale=max(inputs, 1) ** -0.5)
    check(randn(tokens, inputs), arrange(weight, weight_layout), randn(outputs))


@pytest.mark.heavy
@pytest.mark.parametrize("inputs", [100, 102])
def test_every_token_count_up_to_two_panels(randn, inputs):
    weight = randn(55, inputs)
    for tokens in [*range(1, 70), 127, 193, 205]:
        check(randn(tokens, inputs), weight, frozen=(0, 1))


@given(data=st.data())
def test_any_layout_and_option(randn, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    leading = draw(st.lists(st.integers(1, 12), max_size=2))
    inputs, outputs = draw(st.integers(4, 300)), draw(st.integers(4, 200))
    check(
        arrange(randn(*leading, inputs), draw(layouts) if leading else "sliced"),
        arrange(
            randn(outputs, inputs, scale=inputs**-0.5),
            draw(layouts.filter(lambda name: name != "broadcast")),
        ),
        arrange(randn(outputs), draw(layouts)) if draw(st.booleans()) else None,
        draw(st.sampled_from(list(eager.ACTIVATIONS))),
        layout=draw(layouts),
        frozen=draw(st.sets(st.integers(0, 2), max_size=2)),
    )


@pytest.mark.parametrize("activation", eager.ACTIVATIONS)
@pytest.mark.parametrize(
    ("low", "high"), [(-1e-3, 1e-3), (-1, 1), (-6, -2), (-10, 10), (-1e4, 1e4)]
)
@pytest.mark.slow_to_interpret
def test_activations_over_their_range(device, dtype, activation, low, high):
    x = torch.linspace(low, high, 4001).to(device, dtype)[:, None]
    check(x, torch.ones_like(x[:1]), None, activation, frozen=(1,))


@pytest.mark.heavy
def test_every_half_value_survives_and_rounding_is_torchs(device):
    for dtype in (torch.bfloat16, torch.float16):
        x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)[:, None]
        for factor in (1.0, 0.3, 1.7):
            weight = torch.full((1, 1), factor, dtype=dtype, device=device)
            expected = (x.float() * weight.float()).to(dtype)
            tiny = torch.finfo(torch.float32).tiny  # bfloat16 hardware flushes subnormals
            torch.testing.assert_close(
                ff.linear(x, weight), expected, rtol=0, atol=2 * tiny, equal_nan=True
            )


@pytest.mark.heavy
@pytest.mark.parametrize("count", [1, 3, 6, 16])
@pytest.mark.parametrize("tokens", [5, 300])
def test_any_number_of_threads(randn, threads, count, tokens):
    threads(count)
    check(randn(tokens, 256), randn(330, 256, scale=1 / 16), randn(330), "gelu")
