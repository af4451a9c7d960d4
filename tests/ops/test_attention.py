import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import eager
import fusedformer as ff
from conformance import arrange, conform, heavy, layouts, skip_on_torch
from fusedformer import backends


def check(q, k, v, mask=None, layout="contiguous", frozen=(), **options):
    conform(
        partial(ff.attention, **options),
        partial(eager.attention, **options),
        q,
        k,
        v,
        mask,
        layout=layout,
        frozen=frozen,
    )


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [
        (1, 1, 1),
        (1, 300, 64),
        (2, 5, 8),
        (5, 2, 26),
        (43, 43, 80),
        (70, 140, 128),
        (20, 37, 256),
        (150, 200, 64),
        heavy(130, 257, 256),
        heavy(400, 390, 64),
    ],
)
def test_sizes(randn, queries, keys, width, is_causal):
    if width > 128 and backends.forced in ("cuda", "cublas"):
        pytest.skip("wider heads are left to Triton")
    if keys == 1 or (queries == 1 and is_causal):
        skip_on_torch("leaves rounding in a gradient of zero")
    check(
        randn(2, 2, queries, width),
        randn(2, 2, keys, width),
        randn(2, 2, keys, width),
        is_causal=is_causal,
    )


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((5, 8), (7, 8), (7, 3)),
        ((3, 5, 8), (7, 8), (1, 7, 8)),
        ((5, 8), (2, 3, 7, 8), (2, 3, 7, 8)),
        ((2, 1, 5, 8), (1, 3, 7, 8), (2, 3, 7, 20)),
        ((2, 3, 2, 5, 8), (3, 1, 7, 8), (2, 1, 2, 7, 8)),
        ((0, 2, 5, 8), (0, 2, 7, 8), (0, 2, 7, 8)),
        ((2, 2, 0, 8), (2, 2, 7, 8), (2, 2, 7, 8)),
        ((2, 2, 5, 8), (2, 2, 0, 8), (2, 2, 0, 8)),
        heavy((65_536, 1, 2, 4), (65_536, 1, 2, 4), (65_536, 1, 2, 4)),
        heavy((1, 65_536, 2, 4), (1, 65_536, 2, 4), (1, 65_536, 2, 4)),
    ],
)
def test_ranks_broadcasting_and_extremes(randn, q, k, v):
    check(randn(*q), randn(*k), randn(*v))


@given(data=st.data())
def test_any_mask_layout_and_option(randn, device, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    # Triton's interpreter would take minutes over the largest.
    is_slow = backends.forced == "triton" and device == "cpu"
    samples, groups, group = (draw(st.integers(1, 2 if is_slow else 3)) for _ in range(3))
    queries = draw(st.integers(4, 70 if is_slow else 110))
    keys = draw(st.integers(4, 150 if is_slow else 280))
    width, value_width = draw(st.integers(4, 40)), draw(st.integers(4, 40))
    mask_shape = [draw(st.sampled_from([size, 1])) for size in (samples, groups * group, queries)]
    bias = randn(*mask_shape[draw(st.integers(0, 2)) :], keys)
    mask = draw(st.sampled_from([None, bias, bias > 0, bias.masked_fill(bias < 0, -torch.inf)]))
    check(
        arrange(randn(samples, groups * group, queries, width), draw(layouts)),
        arrange(randn(samples, groups, keys, width), draw(layouts)),
        arrange(randn(samples, groups, keys, value_width), draw(layouts)),
        arrange(mask, draw(layouts)),
        layout=draw(layouts),
        frozen=draw(st.sets(st.integers(0, 3), max_size=3)),
        enable_gqa=True,
        scale=draw(st.sampled_from([None, 0.2])),
        is_causal=mask is None and draw(st.booleans()),
        dropout_p=draw(st.sampled_from([0.0, 0.25])),
    )


@pytest.mark.parametrize("hidden", [(0, 0, 3), (1, 1), (0,)], ids=["row", "head", "sample"])
def test_every_key_masked_gives_zeros(randn, device, hidden):
    q, k, v = randn(2, 2, 9, 16), randn(2, 2, 150, 16), randn(2, 2, 150, 16)
    keep = torch.ones(2, 2, 9, 150, dtype=torch.bool, device=device)
    keep[hidden] = False
    check(q, k, v, keep)
    assert not ff.attention(q, k, v, keep)[hidden].any()


@pytest.mark.parametrize(
    "hidden", [slice(0, 270), slice(20, 290), slice(7, None)], ids=["left", "middle", "right"]
)
def test_whole_tiles_masked(randn, hidden):
    mask = randn(2, 1, 1, 300)
    mask[..., hidden] = -torch.inf
    check(randn(2, 2, 60, 16), randn(2, 2, 300, 16), randn(2, 2, 300, 16), mask)


@pytest.mark.parametrize("keys", [43, 200])
def test_a_row_of_the_lowest_finite_value(randn, device, keys):
    if device == "cuda":
        skip_on_torch("takes that value for minus infinity")
    mask = randn(6, keys).float()
    mask[2] = torch.finfo(torch.float32).min
    check(randn(2, 2, 6, 16), randn(2, 2, keys, 16), randn(2, 2, keys, 16), mask)


@pytest.mark.parametrize("slope", [0.02, 1.0, -1.0])
def test_keys_that_drift(randn, device, dtype, slope):
    """Sums are rescaled as the scores grow along the keys, whose offset is then far beyond their
    spread. The queries' gradient cancels that offset, which shows any rounding on the way."""
    if dtype == torch.float32 and abs(slope) == 1:
        skip_on_torch("is at the edge of the rule here")
    q, k, v = randn(1, 1, 40, 16), *randn(2, 1, 1, 400, 16)
    k = k + (slope * torch.arange(400, device=device)[:, None]).to(dtype)
    conform(ff.attention, eager.attention, q, k, v, flash=True)


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize("sizes", [(3, 7), (5, 5)])
def test_torchs_bias_objects(randn, make, sizes):
    bias = make(*sizes)
    conform(
        partial(ff.attention, attn_mask=bias),
        partial(eager.attention, mask=bias._materialize(randn(1).device)),
        randn(2, 2, sizes[0], 8),
        *randn(2, 2, 2, sizes[1], 8),
    )
    scores = randn(*sizes)
    expected = ff.softmax(scores, mask=bias._materialize(scores.device))
    torch.testing.assert_close(ff.softmax(scores, mask=bias), expected)


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
@pytest.mark.parametrize("case", ["plain", "dropout", "mask", "trained mask", "narrow values"])
def test_the_result_has_sdpas_strides(rank, case):
    shape = (2, 3, 4, 5, 8)[-rank:]
    for order in itertools.permutations(range(rank)):
        q = torch.randn([shape[i] for i in order]).permute([order.index(i) for i in range(rank)])
        v = q[..., :4] if case == "narrow values" else q
        mask = torch.randn(5, 5, requires_grad=case == "trained mask") if "mask" in case else None
        args = q, q, v, mask, 0.1 * (case == "dropout")
        assert ff.attention(*args).stride() == F.scaled_dot_product_attention(*args).stride(), order


@pytest.mark.parametrize("device", ["triton-interpreted"], indirect=True)
def test_the_batch_size_of_a_3d_input_is_no_constant_of_the_kernel(device, monkeypatch):
    heads = []
    monkeypatch.setattr("fusedformer.triton.attention.launch", lambda *x, **_: heads.append(x[-1]))
    for samples in (3, 5):
        ff.attention(*torch.randn(3, samples, 7, 16), torch.randn(samples, 7, 7))
    assert heads[0] is heads[1]


def test_a_mask_that_is_constant_along_the_keys(randn):
    q, k, v = randn(2, 2, 50, 16), randn(2, 2, 150, 16), randn(2, 2, 150, 16)
    check(q, k, v, randn(2, 1, 50, 1) > 0)
    bias = randn(50, 1).float().requires_grad_()
    ff.attention(q.float(), k.float(), v.float(), bias).sum().backward()
    assert bias.grad.abs().max() < 1e-4


@pytest.mark.heavy
@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize("masked", [False, True])
def test_one_head_on_many_threads(randn, threads, count, masked):
    threads(count)
    q, k, v = randn(3, 1, 1, 420, 32)
    check(q, k, v, randn(420, 420) if masked else None, is_causal=not masked, dropout_p=0.1)


def test_nested_tensors_are_left_to_torch():
    x = torch.nested.nested_tensor(
        [torch.randn(3, 2, 8), torch.randn(5, 2, 8)], layout=torch.jagged
    ).transpose(1, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert torch.equal(ff.attention(x, x, x).values(), expected.values())


@pytest.mark.parametrize(
    ("queries", "heads", "key_heads"), [(1, 9, 3), (1, 5, 1), (5, 3, 3), (2, 2, 1)]
)
@pytest.mark.parametrize("mask_heads", [1, None], ids=["one mask", "a mask each"])
@pytest.mark.slow_to_interpret
def test_few_queries_share_out_their_keys(randn, threads, queries, heads, key_heads, mask_heads):
    """A thread's whole share of the keys is hidden from the first query."""
    threads(2)
    q, k, v = randn(1, heads, queries, 20), *randn(2, 1, key_heads, 700, 20)
    mask = randn(1, mask_heads or heads, queries, 700)
    mask[:, 0, 0, :400] = -torch.inf
    check(q, k, v, mask, enable_gqa=True)
