"""Hopper's products, with each of their tiles, and its attention."""

import itertools
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import eager
import emulated_gpu
import fusedformer as ff
from conformance import arrange, conform
from fusedformer.backends import cuda_library
from fusedformer.ops.qkv import qkv

pytestmark = [
    pytest.mark.parametrize("device", ["cuda-gpu", "cuda-emulated-upwards"], indirect=True),
    pytest.mark.parametrize("dtype", ["bfloat16", "float16"], indirect=True),
]
# The rows and columns of a tile.
PLANS = [(128, 192), (128, 128), (64, 128), (64, 64)]


@pytest.fixture
def expect_use(device):
    if not cuda_library.runs_hopper_products(torch.device(device)):
        pytest.skip("needs a Hopper card, and its products built")

    @contextmanager
    def expect(is_used=True):
        if device == "cuda":
            with ff.hopper_products(), torch.profiler.profile() as profile:
                yield
            assert any("hopper" in event.name for event in profile.events()) == is_used
        else:
            before = cuda_library.load().ff_emulator_boxes()
            yield
            assert (cuda_library.load().ff_emulator_boxes() > before) == is_used

    return expect


@pytest.fixture(params=PLANS, ids=str)
def plan(request, expect_use):
    cuda_library.load().ff_cuda_force_plan(*request.param)
    with torch.autograd.set_multithreading_enabled(False):
        yield
    cuda_library.load().ff_cuda_force_plan(0, 0)


def check(randn, rows, width, hidden, layout="contiguous", is_gated=False, frozen=(), **options):
    w1, up = (arrange(w, layout) for w in randn(2, hidden, width, scale=width**-0.5))
    w2 = arrange(randn(width, hidden, scale=hidden**-0.5), layout)
    conform(
        lambda *x: ff.feed_forward(*x[:5], up=x[5], **options),
        lambda *x: eager.feed_forward(*x[:5], up=x[5], **options),
        *(randn(rows, width), w1, None if frozen else randn(hidden), w2, randn(width)),
        up if is_gated else None,
        frozen=frozen,
    )


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_every_tile_with_several_for_a_block(randn, device, expect_use, plan, layout):
    """No size is a multiple of a tile's, and the second product goes round the ring of stages."""
    rows = 650 if device == "cpu" else 20_001
    x, weight, bias = randn(rows, 136), arrange(randn(392, 136, scale=0.1), layout), randn(392)
    inputs = x, weight, bias
    with expect_use():
        conform(
            partial(ff.linear, activation="gelu"), partial(eager.linear, activation="gelu"), *inputs
        )
        conform(
            ff.linear, eager.linear, randn(70, 520), arrange(randn(72, 520, scale=0.05), layout)
        )


def test_three_projections_of_different_widths(randn, expect_use, plan):
    x, weight, bias = randn(130, 48), randn(200, 48, scale=0.1), randn(200)
    expected = eager.linear(x.float(), weight.float(), bias.float()).to(x.dtype)
    with expect_use():
        found = qkv(x, weight, bias, weight[:8], bias[:8], weight[64:], bias[64:])
    for part, wanted in zip(found, (expected, expected[:, :8], expected[:, 64:]), strict=True):
        torch.testing.assert_close(part, wanted)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize(("rows", "keys"), [(1, 8), (100, 8), (1300, 8), (300, 392)])
def test_gradients_of_three_projections(randn, device, expect_use, layout, rows, keys, monkeypatch):
    """With many rows, the weights' last tiles are cut into pieces, and with many keys several
    warps' columns make up a bias. A weight and a bias are frozen."""
    monkeypatch.setattr("fusedformer.backends.cuda.products_backward_on_cublas", None)
    monkeypatch.setattr("fusedformer.backends.cuda._MOST_ROWS_IN_BACKWARD", 1 << 20)
    rows, width = (rows, 200) if device == "cpu" else (13 * rows, 1096)
    layers = [
        y for n in (136, keys, 72) for y in (arrange(randn(n, width, scale=0.1), layout), randn(n))
    ]

    def separately(x, *layers):
        return [eager.linear(x, *layers[index : index + 2]) for index in (0, 2, 4)]

    with expect_use():
        conform(qkv, separately, randn(rows, width), *layers, frozen=(3, 6))


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gelu"},
        {"activation": "relu", "frozen": (3,)},
        {"activation": "silu", "is_gated": True, "dropout_p": 0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize("sizes", [(65, 8, 8), (1100, 72, 136)], ids=str)
def test_epilogues_and_their_derivatives(randn, device, expect_use, sizes, options):
    if device == "cpu":
        emulated_gpu.run_threads(downwards="is_gated" in options)
    with expect_use():
        check(randn, *sizes, **options)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [((70, 12, 16), {}), ((70, 16, 12), {}), ((70, 16, 16), {"layout": "misaligned"})],
    ids=str,
)
def test_what_tma_cannot_read_keeps_the_general_kernel(randn, expect_use, sizes, options):
    with expect_use(False):
        check(randn, *sizes, **options)


def test_they_can_be_turned_off(randn, expect_use):
    with expect_use(False), ff.hopper_products(False):
        check(randn, 70, 16, 16)


@pytest.mark.parametrize(
    ("queries", "keys", "width", "options"),
    [
        (450, 450, 64, {}),
        (450, 450, 64, {"is_causal": True}),
        (330, 200, 128, {"is_causal": True}),
        (70, 600, 72, {}),
        (400, 400, 32, {"window_size": (64, 64)}),
        (400, 130, 16, {"window_size": (300, 5)}),
        (200, 140, 128, {"dropout_p": 0.2}),
    ],
    ids=str,
)
def test_attention_with_several_tiles_for_a_block(
    randn, device, expect_use, queries, keys, width, options
):
    samples = 1 if device == "cpu" else 90
    q, k, v = randn(samples, 4, queries, width), *randn(2, samples, 2, keys, width)
    fused, plain = (partial(x.attention, enable_gqa=True, **options) for x in (ff, eager))
    with expect_use():
        conform(fused, plain, q, k, v)


@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_sequences_never_meet(randn, device, expect_use, is_causal):
    """Every third is NaN. There are more than a block lists at once, and some are empty."""
    lengths = [200, 0, 1, 64, 65, *torch.randint(0, 9, (70,)).tolist()]
    heads = 2 if device == "cpu" else 96
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    tensors, grad = randn(3, sum(lengths), heads, 16), randn(sum(lengths), heads, 16)

    def results(ops, tensors):
        """The output, and the three gradients."""
        tensors = tensors.detach().requires_grad_()
        out = ops.varlen_attention(*tensors, offsets, offsets, 200, 200, is_causal=is_causal)
        return torch.cat([out[None], *torch.autograd.grad(out, tensors, grad.to(out))]).detach()

    expected = results(eager, tensors.float())
    is_spoiled = (torch.arange(len(lengths)) % 3 == 1).repeat_interleave(torch.tensor(lengths))
    tensors[:, is_spoiled] = torch.nan
    with expect_use():
        found = results(ff, tensors).float()
    assert found[0, is_spoiled].isnan().all()
    found, expected, step = (
        found[:, ~is_spoiled],
        expected[:, ~is_spoiled],
        torch.finfo(grad.dtype).eps,
    )
    torch.testing.assert_close(found[0], expected[0], rtol=step, atol=2 * step)
    assert (found - expected).norm() <= step * expected.norm()


def test_attention_that_tma_cannot_read_keeps_the_general_kernel(randn, expect_use):
    q, k, v = randn(3, 2, 2, 70, 16)
    with expect_use(False):
        conform(ff.attention, eager.attention, q, arrange(k, "broadcast"), v)
        conform(ff.attention, eager.attention, q, k, arrange(v, "misaligned"))
