import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eager
import fusedformer as ff
from conformance import arrange, conform, layouts


def offsets(lengths, device, dtype=torch.int32):
    return torch.tensor([0, *lengths], device=device).cumsum(0).to(dtype)


def check(q, k, v, bias, cu_q, cu_k, max_q, max_k, layout="contiguous", **options):
    def through(ops):
        return lambda q, k, v, bias: ops.varlen_attention(
            q, k, v, cu_q, cu_k, max_q, max_k, relative_bias=bias, **options
        )

    conform(through(ff), through(eager), q, k, v, bias, layout=layout)


@given(data=st.data())
def test_any_lengths_layout_and_option(randn, device, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    pairs = draw(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 150)), max_size=3))
    queries, keys = zip(*draw(st.permutations([(9, 11), *pairs])), strict=True)
    max_q, max_k = max(queries) + draw(st.integers(0, 2)), max(keys) + draw(st.integers(0, 2))
    groups, group, width = (
        draw(st.integers(1, 2)),
        draw(st.integers(1, 2)),
        draw(st.integers(4, 40)),
    )
    bias = randn(groups * group, max_q + max_k - 1) if draw(st.booleans()) else None
    index_type = draw(st.sampled_from([torch.int32, torch.int64]))
    check(
        arrange(randn(sum(queries), groups * group, width), draw(layouts)),
        arrange(randn(sum(keys), groups, width), draw(st.sampled_from(["contiguous", "sliced"]))),
        arrange(randn(sum(keys), groups, 24), draw(st.sampled_from(["reversed", "misaligned"]))),
        arrange(bias, draw(layouts)),
        offsets(queries, device, index_type),
        offsets(keys, device, index_type),
        max_q,
        max_k,
        layout=draw(layouts),
        enable_gqa=True,
        is_causal=draw(st.booleans()),
        dropout_p=draw(st.sampled_from([0.0, 0.25])),
    )


@pytest.mark.slow_to_interpret
def test_long_and_short_sequences_with_a_bias(randn, device):
    lengths = [1, 420, 0, 48, 129]
    cu_seq = offsets(lengths, device)
    check(*randn(3, sum(lengths), 2, 64), randn(2, 839), cu_seq, cu_seq, 420, 420)


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_tokens(randn, device, lengths):
    q = randn(0, 2, 8).requires_grad_()
    cu_seq = offsets(lengths, device)
    out = ff.varlen_attention(q, q, q, cu_seq, cu_seq, 0, 0)
    out.sum().backward()
    assert out.shape == q.grad.shape == (0, 2, 8)


@pytest.mark.parametrize(
    "values", [[1, 3, 6], [0, 4, 3, 6], [0, 3, 5], [0, 3, 7], [0, 1, 6], [0, -2, 6]]
)
def test_invalid_offsets_raise(device, values):
    if device != "cpu":
        pytest.skip("a GPU clamps them")
    q = torch.randn(6, 2, 8, device=device)
    bad = torch.tensor(values, device=device)
    good = offsets([3, 3, 0][: len(values) - 1], device)
    with pytest.raises(ValueError, match="cu_seq_q"):
        ff.varlen_attention(q, q, q, bad, good, 4, 4)
    with pytest.raises(ValueError, match="cu_seq_k"):
        ff.varlen_attention(q, q, q, good, bad, 4, 4)
