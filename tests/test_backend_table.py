"""Which backend a GPU gets, with a stand-in for the card."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from typer.testing import CliRunner

import fusedformer as ff
from fusedformer import backends
from fusedformer.backends import cuda_library
from fusedformer.cli.app import app
from fusedformer.ops.op import OPS, Op

pytest.importorskip("triton")
GPU = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    def install(capability, has_cuda=True):
        def problem(index, tensor_cores):
            return None if has_cuda and (capability >= (8, 0) or not tensor_cores) else "no code"

        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(cuda_library, "problem", problem)
        monkeypatch.setattr(Op, "is_sound", lambda *args: True)
        monkeypatch.setattr(backends, "MEASURED", {})
        backends._ask_gpu.cache_clear()

    yield install
    backends._ask_gpu.cache_clear()


def chosen(op, *shapes, dtype=torch.bfloat16, options=(), trained=()):
    """The backend for tensors of these shapes on the card."""
    with FakeTensorMode():
        tensors = [
            shape and torch.empty(shape, dtype=dtype, device=GPU, requires_grad=i in trained)
            for i, shape in enumerate(shapes)
        ]
        return OPS[op].choose([*tensors, *options], training=False)


def product(rows, **options):
    return chosen("linear", (rows, 768), (3072, 768), None, options=[1], **options)


def norm(rows):
    return chosen("add_layer_norm", (rows, 768), *[None] * 4, options=[1e-5, 0.0, False])


def attention(samples, width=64, mask=None, dropout_p=0.0, window=(-1, -1), **options):
    heads = (samples, 12, 512, width)
    rest = [0, 0, None, False, dropout_p, *window]
    return chosen("attention", *[heads] * 3, mask, None, None, None, options=rest, **options)


def packed(tokens, sequences):
    heads, offsets, rest = (tokens, 12, 64), (sequences + 1,), [512, 512, None, False, 0.0, -1, -1]
    return chosen("varlen_attention", *[heads] * 3, None, offsets, offsets, None, options=rest)


def test_the_defaults_of_a_new_card(card):
    card((8, 0))
    assert [product(rows) for rows in (1, 256, 257, 30_000)] == ["cuda", "cuda", "cublas", "cublas"]
    assert product(30_000, dtype=torch.float32) == "cublas"
    assert [norm(rows) for rows in (1, 30_000)] == ["cuda", "cuda"]
    assert [attention(samples) for samples in (1, 64)] == ["cuda", "torch"]
    assert attention(1, dtype=torch.float32) == attention(64, mask=(512, 512)) == "torch"
    assert attention(64, mask=(512, 512), trained=[3]) == attention(64, width=26) == "cuda"
    assert attention(64, mask=(512, 512), dropout_p=0.1) == "cuda"  # as with gradients
    assert attention(64, window=(64, 64)) == "cuda"
    assert [packed(600, 3), packed(20_000, 64), packed(64 * 512, 64)] == ["cuda", "cuda", "torch"]
    assert product(1, dtype=torch.float64) is None


@pytest.mark.parametrize("op", backends.GPU_DEFAULTS)
def test_every_backend_can_be_forced_for_every_op(card, op):
    card((9, 0))
    for kind in backends.GPU_DEFAULTS[op]:
        serving = backends.serving(op, GPU, torch.float16, kind)
        assert set(serving) == {"cuda", "cublas", "triton", "torch"}


def test_without_the_cuda_library_small_calls_are_torchs(card):
    card((8, 6), has_cuda=False)
    assert backends.describe(GPU, torch.float16, is_small=True) == "the torch backend"
    assert [norm(30_000), packed(20_000, 64), product(30_000)] == ["triton", "triton", "torch"]


def test_an_old_card_runs_what_it_can(card):
    card((7, 5))
    assert backends.describe(GPU, torch.float16, is_small=True) == (
        "the cuda backend for add_layer_norm, add_rms_norm, feed_forward, linear, "
        "linear_cross_entropy, qkv, rotary, softmax, "
        "and the torch backend for attention, varlen_attention"
    )
    card((6, 1), has_cuda=False)
    assert backends.describe(GPU, torch.float32) == "the torch backend"
    assert backends.describe(torch.device("mps"), torch.float16) == "the torch backend"


@pytest.mark.parametrize(("width", "expected"), [(128, "cuda"), (256, "triton"), (264, "torch")])
def test_a_wide_head_goes_to_the_next_backend(card, monkeypatch, width, expected):
    monkeypatch.setitem(backends.GPU_DEFAULTS, "attention", {"half": ["cuda", "triton", "torch"]})
    card((9, 0))
    with FakeTensorMode():
        x = torch.empty(1, 2, 3, width, dtype=torch.float16, device=GPU)
        assert (
            OPS["attention"].choose([x, x, x, *[None] * 4, 0, 0, 1, False, 0, -1, -1], False, True)
            == expected
        )


def test_a_measurement_counts_for_its_own_kind_of_card(card):
    for capability, expected in (((8, 0), "torch"), ((8, 9), "cublas")):
        card(capability)
        backends.MEASURED["8.0"] = {"linear": {"half": ["torch", "triton"]}}
        assert [product(30_000), product(1)] == [expected, "cuda"]


def test_check_fails_if_the_library_cannot_run(card, monkeypatch):
    card((9, 0), has_cuda=False)
    monkeypatch.setattr(cuda_library, "path", "built")
    monkeypatch.setattr(cuda_library, "description", lambda: "built with nvcc 13")
    monkeypatch.setattr("fusedformer.cli.check.devices", lambda: [GPU])
    monkeypatch.setattr("fusedformer.cli.check._targets", lambda device: [])
    monkeypatch.setattr("fusedformer.cli.check.replays_exactly", lambda *args: True)
    result = CliRunner().invoke(app, ["check"])
    assert result.exit_code == 1
    assert "cannot run: no code" in " ".join(result.output.split())


def test_the_compiler_takes_the_choice_as_a_constant(card):
    card((9, 0))

    @torch.compile(fullgraph=True, backend="eager")
    def count(x):
        return x + len(backends.serving("softmax", GPU, x.dtype))

    assert count(torch.zeros(())) == 4
    assert backends._ask_gpu.cache_info().misses == 1  # it was run, not traced


@pytest.mark.skipif(bool(cuda_library.hopper_absence()), reason="they are not built")
def test_hoppers_products_take_large_inputs(card):
    card((9, 0))
    assert product(30_000) == "cuda"
    with ff.hopper_products(False):
        assert product(30_000) == "cublas"
