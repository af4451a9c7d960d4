"""Each variant that the launchers choose among, at sizes that the general tests seldom draw."""

import copy
import itertools

import pytest
import torch

import eager
import fusedformer as ff
from conformance import arrange, conform, conform_modules, randomize
from fusedformer import backends
from fusedformer.ops.op import Op
from fusedformer.ops.qkv import qkv

pytestmark = pytest.mark.parametrize(
    "device", ["cuda-gpu", "cuda-emulated-upwards", "cuda-emulated-downwards"], indirect=True
)
in_half = pytest.mark.parametrize("dtype", ["bfloat16", "float16"], indirect=True)


def check(name, *inputs, **options):
    fused, plain = getattr(ff, name), getattr(eager, name)
    conform(lambda *x: fused(*x, **options), lambda *x: plain(*x, **options), *inputs)


# A team of one thread, part of a warp, several warps, a whole block, and one that streams.
@pytest.mark.parametrize("width", [8, 72, 2056, 8192, 8200, 2051])
def test_teams_of_every_size(randn, width):
    rows = 70 if width < 100 else 11
    x, residual, weight, bias = *randn(2, rows, width), *randn(2, width)
    check("add_layer_norm", x, residual, weight, bias, dropout_p=0.1, return_sum=True)
    for mask in (residual, residual > -1):
        conform(
            lambda x, mask: ff.softmax(x, mask=mask, dropout_p=0.1),
            lambda x, mask: eager.softmax(x, mask, dropout_p=0.1),
            x,
            mask,
        )


def test_causal_softmax_in_whole_packs(randn):
    check("softmax", randn(2, 40, 48), is_causal=True)


@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize("is_causal", [False, True])
def test_heads_that_fill_their_tiles(randn, width, is_causal):
    q, k, v = randn(1, 2, 136, width), *randn(2, 1, 1, 200, width)
    check("attention", q, k, v, is_causal=is_causal, enable_gqa=True, dropout_p=0.1)


@pytest.mark.parametrize("shape", list(itertools.product([1, 5], [1, 3], [1, 70])), ids=str)
def test_every_way_to_share_a_bias(randn, shape):
    check("attention", randn(5, 3, 70, 8), *randn(2, 5, 3, 72, 8), randn(*shape, 72))


@pytest.mark.parametrize("slope", [0.02, 1.0, -1.0])
def test_a_bias_that_drifts_along_the_keys(randn, device, slope):
    """Sums are rescaled only once the scores have outgrown their shift."""
    q, k, v = randn(1, 1, 40, 16), *randn(2, 1, 1, 400, 16)
    check("attention", q, k, v, slope * torch.arange(400, device=device)[None])


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_a_scale_that_is_not_positive(randn, scale):
    check("attention", *randn(3, 1, 2, 70, 16), scale=scale, is_causal=True)


def test_one_query_shares_out_its_keys(randn):
    q, k, v, mask = randn(2, 2, 1, 64), *randn(2, 2, 2, 700, 64), randn(2, 1, 1, 700)
    mask[0, ..., :400] = -torch.inf
    check("attention", q, k, v, mask, dropout_p=0.1)


@pytest.mark.parametrize("values", [[-5, 3, 200], [9, 2, 7], [0, 2**31 - 1, -(2**31)]])
def test_invalid_offsets_stay_in_bounds_in_backward(randn, device, values, monkeypatch):
    """The results are unspecified. The sanitizers check the addresses."""
    monkeypatch.setattr("fusedformer.ops.varlen_attention._check_offsets", lambda args: None)
    x, bias = randn(12, 2, 8).requires_grad_(), randn(2, 11).requires_grad_()
    offsets = torch.tensor(values, dtype=torch.int32, device=device)
    out = ff.varlen_attention(x, x, x, offsets, offsets, 6, 6, relative_bias=bias)
    grads = torch.autograd.grad(out, [x, bias], torch.ones_like(out))
    assert [grad.cpu().shape for grad in grads] == [x.shape, bias.shape]


def test_keys_that_no_head_reads(randn):
    k = randn(1, 2, 5, 8).requires_grad_()
    ff.attention(randn(1, 0, 5, 8), k, k, enable_gqa=True).sum().backward()
    assert not k.grad.any()


def test_a_wider_head_is_refused(randn):
    with pytest.raises(RuntimeError, match="'cuda' cannot serve head sizes above 128"):
        ff.attention(*randn(3, 1, 1, 4, 136))


@in_half
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("rows", [9, 1100])
def test_products_of_both_tile_sizes(randn, device, rows, layout):
    width, hidden = (520, 72) if rows < 100 else (40, 136 if device == "cpu" else 2056)
    w1, up = (arrange(w, layout) for w in randn(2, hidden, width, scale=width**-0.5))
    w2 = arrange(randn(width, hidden, scale=hidden**-0.5), layout)
    conform(
        lambda *x: ff.feed_forward(*x[:5], up=x[5], dropout_p=0.1),
        lambda *x: eager.feed_forward(*x[:5], up=x[5], dropout_p=0.1),
        *(randn(rows, width), w1, randn(hidden), w2, randn(width), up),
    )


@in_half
def test_fused_products_are_ours_and_not_torchs(randn, monkeypatch):
    monkeypatch.setattr(backends.torch_products, "product", None)
    x, weight = randn(130, 48), randn(136, 48, scale=0.1)
    expected = eager.linear(x.float(), weight.float()).to(x.dtype)
    torch.testing.assert_close(ff.linear(x, weight, None, "relu"), expected.relu())
    found = qkv(x, weight[:8], None, weight[8:], None, weight[:40], None)
    torch.testing.assert_close(torch.cat(found, 1), torch.cat([expected, expected[:, :40]], 1))


def test_a_failed_allocation_is_torchs_out_of_memory_error(device):
    """The scratch for 2^38 queries is 4 TB. Every tensor here is a view of one element."""

    def view(*shape):
        return torch.zeros((), device=device).expand(shape)

    q, k = view(2**10, 1, 2**28, 8), view(2**10, 1, 1, 8)
    saved = q, k, k, None, None, None, None, q, view(*q.shape[:3], 2)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        backends.kernels("cuda").attention_backward(
            q, saved, [None] * 4, 0, 0, 1.0, False, 0.0, -1, -1
        )


@in_half
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("width", [48, 30])
@torch.no_grad()
def test_a_whole_layer_in_one_call(randn, device, dtype, norm_first, width, monkeypatch):
    stock = torch.nn.TransformerEncoderLayer(width, 3, 75, batch_first=True, norm_first=norm_first)
    stock = randomize(stock).to(device, dtype).eval()
    x, pads = randn(2, 70, width), randn(2, 70) > 1
    monkeypatch.setattr(Op, "run", None)
    conform_modules(
        ff.fuse(copy.deepcopy(stock)),
        stock,
        lambda layer, to: layer(to(x), src_key_padding_mask=pads),
    )
