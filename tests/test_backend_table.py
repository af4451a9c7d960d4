"""Which backend a GPU gets, with a stand-in for the card."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fusedformer as ff
from fusedformer import backends
from fusedformer.backends import cuda_library

pytest.importorskip("triton")
GPU = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    def install(capability, has_cuda=True):
        def problem(index, tensor_cores):
            return None if has_cuda and (capability >= (8, 0) or not tensor_cores) else "no code"

        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(cuda_library, "problem", problem)
        backends._ask_gpu.cache_clear()

    yield install
    backends._ask_gpu.cache_clear()


@pytest.mark.parametrize("op", backends.GPU_DEFAULTS)
def test_a_new_card_has_both_with_the_default_first(card, op):
    card((9, 0))
    for dtype, precision in ((torch.bfloat16, "half"), (torch.float32, "float32")):
        serving = backends.serving(op, GPU, dtype)
        assert (serving[0], set(serving)) == (
            backends.GPU_DEFAULTS[op][precision],
            {"cuda", "triton"},
        )
    assert backends.serving(op, GPU, torch.float64) == ()


def test_without_the_cuda_library_triton_serves_everything(card):
    card((8, 6), has_cuda=False)
    assert backends.describe(GPU, torch.float16) == "the triton backend"


def test_an_old_card_runs_what_it_can(card):
    card((7, 5))
    assert backends.describe(GPU, torch.float16) == (
        "the cuda backend for add_layer_norm, add_rms_norm, feed_forward, linear, qkv, softmax, "
        "and the reference backend for attention, varlen_attention"
    )


@pytest.mark.parametrize(("width", "expected"), [(128, "cuda"), (256, "triton"), (264, None)])
def test_a_wide_head_goes_to_the_next_backend(card, monkeypatch, width, expected):
    monkeypatch.setitem(backends.GPU_DEFAULTS, "attention", {"half": "cuda"})
    card((9, 0))
    with FakeTensorMode():
        x = torch.empty(1, 2, 3, width, dtype=torch.float16, device=GPU)
        code = make_fx(lambda x: ff.attention(x, x, x))(x).code
    assert [name for name in ("cuda", "triton") if f"'{name}', False" in code] == [expected] * bool(
        expected
    )


def test_the_compiler_takes_the_choice_as_a_constant(card):
    card((9, 0))

    @torch.compile(fullgraph=True, backend="eager")
    def count(x):
        return x + len(backends.serving("softmax", GPU, x.dtype))

    assert count(torch.zeros(())) == 2
    assert backends._ask_gpu.cache_info().misses == 1  # it was run, not traced


def test_small_inputs_and_hoppers_products_prefer_cuda(card, monkeypatch):
    monkeypatch.setitem(backends.GPU_DEFAULTS, "linear", {"half": "triton", "small": "cuda"})
    card((9, 0))
    assert backends.serving("linear", GPU, torch.float16)[0] == "triton"
    assert backends.serving("linear", GPU, torch.float16, is_small=True)[0] == "cuda"
    if cuda_library.hopper_absence() is None:
        with ff.hopper_products():
            assert backends.serving("linear", GPU, torch.float16)[0] == "cuda"
