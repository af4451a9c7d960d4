import math

import pytest
import torch
import torch.nn.functional as F

import eager
import fusedformer as ff
from conformance import kernel_calls, randomize
from drop_ins import check, pair

pytestmark = pytest.mark.usefixtures("no_reference")


@pytest.mark.parametrize("shape", [24, (5, 24)])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"eps": 0.1}])
@pytest.mark.parametrize(("samples", "is_ours"), [(3, False), (5000, True)])
def test_layer_norm(shape, options, samples, is_ours):
    with kernel_calls() as calls:
        check(*pair("LayerNorm", shape, **options), torch.randn(samples, 5, 24))
    assert bool(calls) == is_ours


def test_layer_norm_without_weights_checks_the_shape():
    norm, x = ff.nn.LayerNorm(8, elementwise_affine=False), torch.randn(3, 8)
    torch.testing.assert_close(norm(x), F.layer_norm(x, (8,)))
    with pytest.raises(RuntimeError, match="input must end in the shape"):
        norm(x.T)


def test_add_layer_norm():
    norm, (x, residual) = randomize(ff.nn.AddLayerNorm(16, dropout=1.0)), torch.randn(2, 4, 16)
    stock = torch.nn.LayerNorm(16)
    stock.load_state_dict(norm.state_dict())
    torch.testing.assert_close(norm(x, residual), stock(residual))
    torch.testing.assert_close(
        norm.eval()(x, residual, return_sum=True), (stock(x + residual), x + residual)
    )


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_feed_forward(gated, hooked):
    block, x, seen = (
        ff.nn.FeedForward(16, dropout=1.0, activation="gelu_tanh", gated=gated),
        torch.randn(3, 16),
        [],
    )
    if hooked:
        block.linear1.register_forward_hook(lambda _, args, out: seen.append(out.shape))
    assert torch.equal(block(x), block.linear2.bias.expand(3, 16))
    weights = (*block.linear1.parameters(), *block.linear2.parameters())
    expected = eager.feed_forward(x, *weights, "gelu_tanh", up=block.up.weight if gated else None)
    torch.testing.assert_close(block.eval()(x), expected)
    assert seen == [(3, 64)] * 2 * hooked


def test_sinusoids_at_any_offset():
    encoding = ff.nn.PositionalEncoding(5, batch_first=True)
    angles = [20_001 / 10000 ** (i // 2 * 2 / 5) for i in range(5)]
    expected = [math.cos(angle) if i % 2 else math.sin(angle) for i, angle in enumerate(angles)]
    torch.testing.assert_close(
        encoding(torch.zeros(1, 2, 5), offset=20_000)[0, 1], torch.tensor(expected)
    )
    assert not encoding.state_dict()


@pytest.mark.parametrize("learned", [False, True])
def test_positions_follow_the_layout_and_the_offset(learned):
    encoding, x = ff.nn.PositionalEncoding(8, 6, learned=learned), torch.randn(6, 3, 8)
    whole = encoding(x)
    assert torch.equal(encoding(x[4:], offset=4), whole[4:])
    assert torch.equal(encoding(x[:, 1]), whole[:, 1])
    encoding.batch_first = True
    assert torch.equal(encoding(x.transpose(0, 1)), whole.transpose(0, 1))


def test_learned_positions_train_and_have_a_limit():
    encoding = ff.nn.PositionalEncoding(8, 6, learned=True)
    encoding(torch.zeros(2, 8), offset=3).sum().backward()
    assert encoding.weight.grad.sum(1).tolist() == [0, 0, 0, 8, 8, 0]
    with pytest.raises(ValueError, match="at most max_len, 6, but is 7"):
        encoding(torch.zeros(2, 8), offset=5)
