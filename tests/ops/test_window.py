"""Sliding windows, in dense and packed attention."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eager
import fusedformer as ff
from conformance import conform, heavy, skip_on_torch


def check(q, k, v, mask=None, **options):
    conform(partial(ff.attention, **options), partial(eager.attention, **options), q, k, v, mask)


@pytest.mark.parametrize(
    ("queries", "keys", "window", "is_causal"),
    [
        (150, 150, (20, 20), False),
        (150, 150, (70, -1), True),
        (1, 300, (40, 0), False),
        (37, 170, (-1, 3), False),
        (170, 37, (5, -1), False),
        heavy(700, 700, (64, 64), False),
        heavy(500, 900, (300, 0), False),
    ],
)
def test_sizes(randn, queries, keys, window, is_causal):
    q, k, v = randn(1, 2, queries, 16), randn(1, 1, keys, 16), randn(1, 1, keys, 16)
    check(q, k, v, window_size=window, is_causal=is_causal, enable_gqa=True)


@pytest.mark.parametrize("kind", ["padding", "bias", "dropout"])
def test_with_a_mask_or_dropout(device, kind):
    q, k, v = torch.randn(3, 2, 1, 140, 16, device=device)
    mask = {
        "padding": torch.arange(140) < torch.tensor([140, 30]).view(2, 1, 1, 1),
        "bias": torch.randn(140, 140),
    }.get(kind)
    p = 0.25 * (kind == "dropout")
    check(q, k, v, None if mask is None else mask.to(device), window_size=(9, 17), dropout_p=p)


@pytest.mark.heavy
@given(
    st.integers(1, 300),
    st.integers(2, 300),
    st.integers(-1, 320),
    st.integers(-1, 320),
    st.booleans(),
)
def test_any_window(device, queries, keys, left, right, is_causal):
    skip_on_torch("leaves rounding in a gradient of zero")
    q, k, v = (torch.randn(1, 2, n, 8, device=device) for n in (queries, keys, keys))
    check(q, k, v, window_size=(left, right), is_causal=is_causal)


def test_the_last_query_lines_up_with_the_last_key(device):
    q, k = torch.zeros(1, 1, 2, 8, device=device), torch.zeros(1, 1, 5, 8, device=device)
    weights = ff.attention(q, k, torch.eye(5, 8, device=device)[None, None], window_size=(1, 0))
    assert weights[0, 0, :, :5].tolist() == [[0, 0, 0.5, 0.5, 0], [0, 0, 0, 0.5, 0.5]]


def test_tiles_outside_the_window_are_never_read(device):
    if ff.backends.forced in ("reference", "torch"):
        pytest.skip("it reads every key")
    q, k, v = (torch.randn(1, 1, n, 16, device=device, requires_grad=True) for n in (9, 600, 600))
    with torch.no_grad():
        k[:, :, :384] = v[:, :, :384] = torch.nan
    out = ff.attention(q, k, v, window_size=(50, 0))
    out.sum().backward()
    assert all(x.isfinite().all() for x in (out, q.grad, k.grad, v.grad))


@pytest.mark.parametrize(
    ("window", "is_causal"), [((4, 4), False), ((70, -1), True), ((3, 0), False)]
)
def test_packed(randn, device, window, is_causal):
    cu_q, cu_k = (
        torch.tensor([0, *itertools.accumulate(lengths)], device=device)
        for lengths in ([5, 140, 2], [5, 140, 30])
    )
    layout = {"cu_q": cu_q, "cu_k": cu_k, "max_q": 140, "max_k": 140}.values()

    def run(ops):
        options = {"window_size": window, "is_causal": is_causal}
        return lambda *tensors: ops.varlen_attention(*tensors, *layout, **options)

    conform(run(ff), run(eager), randn(147, 1, 16), randn(175, 1, 16), randn(175, 1, 16))


@pytest.mark.parametrize("window", [3, (1,), (-2, 0), (1.5, 0), None])
def test_an_invalid_window_is_named(window):
    x = torch.randn(1, 1, 3, 8)
    with pytest.raises(ValueError, match="window_size must be two ints"):
        ff.attention(x, x, x, window_size=window)


def test_a_huge_window_hides_nothing(device):
    x = torch.randn(1, 1, 5, 8, device=device)
    torch.testing.assert_close(
        ff.attention(x, x, x, window_size=(2**70, 2**40)), ff.attention(x, x, x)
    )
