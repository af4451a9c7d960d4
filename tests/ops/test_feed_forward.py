import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eager
import fusedformer as ff
from conformance import arrange, conform, layouts


def parameters(randn, width, hidden, outputs):
    expand, contract = max(width, 1) ** -0.5, max(hidden, 1) ** -0.5
    return [
        randn(hidden, width, scale=expand),
        randn(hidden),
        randn(outputs, hidden, scale=contract),
        randn(outputs),
        randn(hidden, width, scale=expand),
    ]


def check(x, tensors, layout="contiguous", frozen=(), **options):
    def through(ops):
        return lambda *args: ops.feed_forward(*args[:5], up=args[5], **options)

    conform(through(ff), through(eager), x, *tensors, layout=layout, frozen=frozen)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("tokens", "width", "hidden"),
    [(1, 7, 769), (19, 192, 1536), (210, 128, 600), (700, 32, 520), (0, 8, 16), (3, 8, 0)],
)
def test_sizes(randn, tokens, width, hidden, gated):
    *tensors, up = parameters(randn, width, hidden, width)
    check(randn(tokens, width), [*tensors, up if gated else None], dropout_p=0.1)


@given(data=st.data())
def test_any_layout_and_option(randn, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    width, hidden, outputs = (draw(st.integers(8, 130)) for _ in range(3))
    varied = layouts.filter(lambda name: name != "broadcast")
    tensors = [arrange(x, draw(varied)) for x in parameters(randn, width, hidden, outputs)]
    for index in draw(st.sets(st.sampled_from([1, 3, 4]))):
        tensors[index] = None
    check(
        arrange(randn(draw(st.integers(1, 4)), draw(st.integers(2, 30)), width), draw(layouts)),
        tensors,
        layout=draw(layouts),
        frozen=draw(st.sets(st.integers(0, 5), max_size=5)),
        activation=draw(st.sampled_from(list(eager.ACTIVATIONS))),
        dropout_p=draw(st.sampled_from([0.0, 0.3])),
    )


def test_only_the_second_weight_trains(randn):
    check(randn(9, 16), parameters(randn, 16, 40, 16), frozen=(0, 1, 2, 4, 5), dropout_p=0.2)


def test_backward_keeps_only_the_pre_activation(no_reference):
    x, (*tensors, _) = (
        torch.randn(50, 16),
        parameters(lambda *s, scale=1: torch.randn(s), 16, 64, 16),
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda t: t):
        ff.feed_forward(x.requires_grad_(), *tensors, dropout_p=0.5)
    assert [t.shape for t in saved if t.dim() and len(t) == 50] == [(50, 16), (50, 64)]


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("tokens", [40, 700])
def test_threads_that_help_each_other_give_the_same_bits(count, tokens, threads):
    """More threads than cores run at very different speeds. The second product is deep."""
    threads(count)
    x, w1, w2 = torch.randn(tokens, 200), torch.randn(1700, 200) / 14, torch.randn(400, 1700) / 40
    first = ff.feed_forward(x, w1, None, w2, None, "relu")
    torch.testing.assert_close(first, (x @ w1.t()).relu() @ w2.t(), rtol=1e-4, atol=1e-4)
    for _ in range(20):
        assert torch.equal(ff.feed_forward(x, w1, None, w2, None, "relu"), first)
