"""The ops under PyTorch's tracers, transforms and modes."""

import onnxruntime
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import eager
import fusedformer as ff
import torchscript
from calls import CALLS, call, inputs, results
from fusedformer.backends import cpu

pytestmark = pytest.mark.parametrize("name", CALLS)


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusedformer":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_opcheck(name):
    with Recorder() as recorder:
        results(call(name, ff, 0.2), inputs(name))
    (forward, args), (backward, backward_args) = recorder.calls
    assert (forward.name(), backward.name()) == (
        f"fusedformer::{name}",
        f"fusedformer::{name}_backward",
    )
    torch.library.opcheck(forward, args)
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, backward_args)
    torch.library.opcheck(backward, detached)


def test_compile_once_for_any_batch(name, no_reference):
    function = call(name, ff)
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for index, samples in enumerate((3, 11)):
        tensors = inputs(name, samples)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            torch.testing.assert_close(results(compiled, tensors), results(function, tensors))


def test_compiled_dropout_draws_new_masks_and_reuses_them_in_backward(name, no_reference):
    function, tensors = call(name, ff, 0.4), inputs(name)

    def twice(*tensors):
        return torch.stack([function(*tensors), function(*tensors)])

    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, tensors), results(twice, tensors))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_op_and_its_gradients(name, strict, no_reference):
    function, tensors = call(name, ff), inputs(name)
    program = torch.export.export(Wrapper(function), tuple(tensors), strict=strict)
    assert f"torch.ops.fusedformer.{name}" in program.graph_module.code
    torch.testing.assert_close(results(program.module(), tensors), results(function, tensors))


def test_onnx_export(name, tmp_path):
    function, tensors = call(name, ff), inputs(name)
    torch.onnx.export(Wrapper(function).eval(), tuple(tensors), tmp_path / "op.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "op.onnx")
    tensors = inputs(name)
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), tensors, strict=True)}
    torch.testing.assert_close(torch.from_numpy(session.run(None, feed)[0]), function(*tensors))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace(name):
    traced, tensors = torchscript.trace(call(name, ff), inputs(name)), inputs(name)
    torch.testing.assert_close(traced(*tensors), call(name, ff)(*tensors))


def test_selective_checkpointing(name, no_reference):
    function, tensors = call(name, ff, 0.2), inputs(name)
    kept = [getattr(torch.ops.fusedformer, name).default]

    def checkpointed(*tensors):
        return checkpoint(
            function,
            *tensors,
            use_reentrant=False,
            context_fn=lambda: create_selective_checkpoint_contexts(kept),
        )

    assert all(map(torch.equal, results(checkpointed, tensors), results(function, tensors)))


def test_inference_mode(name, no_reference):
    tensors = inputs(name, requires_grad=True)
    with torch.inference_mode():
        out = call(name, ff)(tensors[0].clone(), *tensors[1:])
    with torch.no_grad():
        assert torch.equal(out, call(name, ff)(*tensors))


def test_meta_tensors(name):
    found = results(call(name, ff, 0.1), inputs(name, device="meta"))
    assert [x.shape for x in found] == [x.shape for x in results(call(name, ff), inputs(name))]


def test_float64_runs_the_reference(name):
    tensors = inputs(name, dtype=torch.float64)
    torch.testing.assert_close(
        results(call(name, ff, 0.2), tensors), results(call(name, eager, 0.2), tensors)
    )


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_double_backward(name, dropout_p):
    def penalty(ops):
        def function(*tensors):
            loss = call(name, ops, dropout_p)(*tensors).sin().sum()
            grads = torch.autograd.grad(loss, tensors, create_graph=True)
            return torch.cat([grad.flatten() for grad in grads])

        return function

    tensors = [x / 2 for x in inputs(name)]
    with ff.backend("reference"):
        expected = results(penalty(ff), [x.double() for x in tensors])
    for actual, exact in zip(results(penalty(ff), tensors), expected, strict=True):
        assert (actual - exact).abs().max() <= 1e-4 * exact.abs().max()


def test_torch_func(name):
    function, (first, *rest) = call(name, ff), inputs(name)
    batch = torch.stack([first, first.flip(0)]).requires_grad_()

    def loss(x):
        return function(x, *rest).square().mean()

    found = torch.func.vmap(torch.func.grad(loss))(batch)
    torch.testing.assert_close(found, torch.autograd.grad(sum(map(loss, batch)), batch)[0])


def test_forward_mode_and_batched_gradients_agree(name):
    function, (first, *rest) = call(name, ff), inputs(name, samples=1)
    backward, forward = (
        torch.autograd.functional.jacobian(
            lambda x: function(x, *rest), first, vectorize=True, strategy=strategy
        )
        for strategy in ("reverse-mode", "forward-mode")
    )
    torch.testing.assert_close(backward, forward, rtol=1e-4, atol=1e-4)


def test_the_profiler_names_the_kernels(name):
    with torch.profiler.profile() as profile:
        call(name, ff)(*inputs(name))
    kernel = name.replace("varlen_", "").replace("layer_", "").replace("rms_", "")
    kernel = kernel.removeprefix("low_rank_").removeprefix("linear_")
    assert any(event.name.startswith(f"fusedformer::{kernel}") for event in profile.events())


def test_frozen_weights_cost_no_products(name, monkeypatch):
    shapes, backward = [], cpu.products_backward

    def counting(x, grads, weights, needs):
        shapes.extend([x.shape] * (needs[0] * len(weights) + sum(needs[1::2])))
        return backward(x, grads, weights, needs)

    monkeypatch.setattr(cpu, "products_backward", counting)
    first, *rest = inputs(name)
    out = call(name, ff)(first.requires_grad_(), *rest)
    monkeypatch.setattr(cpu, "add_product", lambda a, *_, **__: shapes.append(a.shape))
    out.sum().backward()
    one, three = ("linear", "linear_cross_entropy"), ("qkv", "feed_forward", "low_rank_linear")
    assert len(shapes) == (1 if name in one else 3 if name in three else 0)


def test_double_backward_on_torchs_operators(name):
    tensors = [x / 2 for x in inputs(name)]
    # With a bias that trains, SDPA would not use its fused kernel.
    frozen = [tensors.pop()] if "attention" in name else []

    def penalty(*leaves):
        loss = call(name, ff)(*leaves, *frozen).sin().sum()
        return torch.cat(
            [x.flatten() for x in torch.autograd.grad(loss, leaves, create_graph=True)]
        )

    with ff.backend("torch"):
        found = results(penalty, tensors)
    torch.testing.assert_close(found, results(penalty, tensors), rtol=1e-3, atol=1e-4)
