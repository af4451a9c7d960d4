import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eager
import fusedformer as ff
from conformance import arrange, conform, heavy, layouts


def check(scores, mask=None, layout="contiguous", **options):
    conform(
        lambda x, m: ff.softmax(x, mask=m, **options),
        lambda x, m: eager.softmax(x, m, **options),
        scores,
        mask,
        layout=layout,
    )


@pytest.mark.parametrize(
    "shape",
    [
        (1,),
        (3, 1),
        (5, 7),
        (2, 3, 769),
        (2, 20_000),
        (2, 3, 40, 128),
        (2, 1, 3, 2, 5, 9),
        heavy((65_536, 3)),
        (0, 4),
        (4, 0),
    ],
)
def test_shapes(randn, shape):
    check(randn(*shape, scale=3), scale=0.7)


@given(data=st.data())
def test_any_mask_layout_and_option(randn, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    shape = [
        *data.draw(st.lists(st.integers(1, 3), max_size=3)),
        data.draw(st.integers(1, 20)),
        data.draw(st.integers(1, 70)),
    ]
    mask_shape = [data.draw(st.sampled_from([size, size, 1])) for size in shape]
    # A float mask constant along the keys has a gradient of zero, against which no error is small.
    bias = randn(*mask_shape[data.draw(st.integers(0, len(shape) - 1)) : -1], shape[-1])
    mask = data.draw(st.sampled_from([None, bias, randn(*mask_shape) > -0.5]))
    check(
        arrange(randn(*shape, scale=2), data.draw(layouts)),
        arrange(mask, data.draw(layouts)),
        data.draw(layouts),
        scale=data.draw(st.sampled_from([1.0, 0.125, -0.5])),
        is_causal=data.draw(st.booleans()),
        dropout_p=data.draw(st.sampled_from([0.0, 0.3])),
    )


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_a_fully_masked_row_is_zero(randn, kind):
    scores = randn(2, 4, 37)
    keep = torch.ones_like(scores, dtype=torch.bool)
    keep[0, 1] = keep[1] = False
    mask = keep if kind == "bool" else torch.zeros_like(scores).masked_fill(~keep, -torch.inf)
    check(scores, mask)
    assert not ff.softmax(scores, mask=mask)[~keep].any()


def test_a_large_finite_mask_is_added_in_float32(randn, dtype):
    scores = randn(3, 40)
    mask = torch.full_like(scores, torch.finfo(dtype).min)
    expected = (scores.float() + mask.float()).softmax(-1).to(dtype)
    torch.testing.assert_close(ff.softmax(scores, mask=mask), expected)


def test_a_float32_mask_on_any_scores(randn):
    check(randn(2, 5, 33), randn(5, 33).float())


def test_large_scores(randn):
    check(randn(4, 100, scale=3000))
