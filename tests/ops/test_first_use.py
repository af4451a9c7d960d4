"""A GPU kernel is compared with PyTorch before it serves by default."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import eager
import emulated_gpu
import fusedformer as ff
from calls import CALLS, call, inputs, results
from conformance import conform
from fusedformer import backends
from fusedformer.ops import direct, first_use
from fusedformer.ops.op import OPS

pytestmark = pytest.mark.filterwarnings("error:fusedformer's")
on_triton = pytest.mark.parametrize("default", ["triton"], indirect=True)
on_cuda = pytest.mark.parametrize("default", ["cuda-emulated"], indirect=True)


@pytest.fixture(params=["triton", "cuda-emulated", "cublas-emulated"])
def default(request, monkeypatch):
    """Makes a GPU backend the CPU's first choice, in a process that has checked nothing."""
    name = request.param.partition("-")[0]
    if name not in backends.ON_CPU:
        pytest.skip(f"{name} does not run on this CPU")
    monkeypatch.setattr(backends, "ON_CPU", (name, "torch"))
    monkeypatch.setattr(first_use, "verdicts", {})
    monkeypatch.setattr(first_use, "_warned", set())
    return name


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"], indirect=True)
def test_a_sound_kernel_serves_and_the_random_state_is_left_alone(default, dtype, name):
    function, tensors = call(name, ff, 0.2), inputs(name, dtype=dtype)
    found, state = results(function, tensors), torch.get_rng_state()
    assert {(x.op, x.backend, verdict) for x, verdict in first_use.verdicts.items()} == {
        (name, default, True)
    }
    with ff.backend(default):
        assert all(map(torch.equal, found, results(function, tensors)))
    assert torch.equal(state, torch.get_rng_state())


@on_cuda
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_planted_fault_is_found_once_and_torch_serves(default, needs_gradients):
    x = torch.randn(1, 2, 70, 16).bfloat16().requires_grad_(needs_gradients)
    with (
        emulated_gpu.without_line(*emulated_gpu.first_wait("tile.cuh")),
        pytest.warns(UserWarning, match="cuda kernel for attention in torch.bfloat16") as caught,
    ):
        found = [ff.attention(x, x, x) for _ in range(3)]
    assert len(caught) == 1
    assert all(torch.equal(out, eager.attention(x, x, x)) for out in found)


@on_triton
def test_a_wrong_gradient_is_found_only_when_gradients_are_wanted(default, monkeypatch):
    monkeypatch.setattr("fusedformer.triton.softmax_backward", lambda *args: args[3].zero_())
    ff.softmax(x := torch.randn(3, 9))
    with pytest.warns(UserWarning, match="triton kernel for softmax .* times the tolerance"):
        conform(ff.softmax, eager.softmax, x)
    assert sorted(first_use.verdicts.values()) == [False, True]


@on_triton
def test_without_a_c_compiler_the_next_backend_serves(default, monkeypatch):
    def launch(*args, **options):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("fusedformer.triton.add_norm.launch", launch)
    with pytest.warns(UserWarning, match="add_layer_norm .* Failed to find C compiler") as caught:
        conform(ff.add_layer_norm, eager.add_layer_norm, *torch.randn(2, 3, 8))
    assert len(caught) == 1


@on_triton
def test_threads_wait_for_one_comparison(default, monkeypatch):
    # The interpreter itself cannot run on two threads.
    monkeypatch.setattr("fusedformer.triton.softmax_forward", backends.cpu.softmax_forward)
    made, compare = [], first_use._share_of_tolerance
    monkeypatch.setattr(first_use, "_share_of_tolerance", lambda *x: made.append(x) or compare(*x))
    x = torch.randn(3, 9)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(ff.softmax, [x] * 8))
    assert len(made) == 1
    torch.testing.assert_close(found, [x.softmax(-1)] * 8)


@on_triton
def test_during_a_capture_torch_serves_and_the_comparison_waits(default, monkeypatch):
    x = torch.randn(3, 9, requires_grad=True)
    with monkeypatch.context() as patch:
        patch.setattr(first_use, "_may_synchronise", lambda device: False)
        assert "Safe" in ff.softmax(x).grad_fn.name()
    assert ff.softmax(x).grad_fn.name() == "SoftmaxBackward"


@on_triton
def test_inside_a_checkpoint_and_autocast(default):
    function = torch.autocast("cpu")(call("feed_forward", ff))
    tensors = inputs("feed_forward")
    found = results(lambda *x: checkpoint(function, *x, use_reentrant=False), tensors)
    assert all(map(torch.equal, found, results(function, tensors)))


@on_triton
@pytest.mark.parametrize("name", CALLS)
def test_under_torch_compile(default, name, monkeypatch):
    torch.compiler.reset()
    graphs, function = [], call(name, ff)
    compiled = torch.compile(
        function,
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for samples in (3, 11):
        tensors = inputs(name, samples)
        torch.testing.assert_close(compiled(*tensors), function(*tensors))
    assert ["'triton'" in graph.code for graph in graphs] == [True]
    assert all(first_use.verdicts.values())


@on_triton
def test_a_fault_found_while_compiling(default, monkeypatch):
    monkeypatch.setattr("fusedformer.triton.softmax_forward", lambda *args: args[3].zero_())
    torch.compiler.reset()
    x = torch.randn(3, 9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = torch.compile(ff.softmax, fullgraph=True, backend="aot_eager")(x)
    assert sum("failed its check" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(found, x.softmax(-1))


def test_a_sample_is_small_and_has_the_callers_widths():
    x, weight = torch.empty(4000, 776, device="meta"), torch.empty(776, 250_002, device="meta").t()
    operands = OPS["linear"].sample([x, weight, None, 1], "triton").operands
    assert [(x.shape, x.is_transposed) for x in operands[:2]] == [
        ((1, 70, 776), False),
        ((258, 776), True),
    ]


@on_cuda
@pytest.mark.parametrize("op", direct._USUAL_CALLS)
@pytest.mark.parametrize("trains", [False, True])
def test_each_op_of_the_layer_loops_is_checked(default, op, trains):
    with emulated_gpu.as_hopper():
        assert direct.native_kernels(op, torch.device("cpu"), torch.bfloat16, trains) is not None
    found = [(use.op, use.needs_gradients, verdict) for use, verdict in first_use.verdicts.items()]
    assert found == [(op, True, True)] * trains + [(op, False, True)]
