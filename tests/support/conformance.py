"""The one comparison behind every test of values."""

import copy
from collections import Counter
from contextlib import contextmanager, suppress
from unittest.mock import patch

import pytest
import torch
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedformer import backends
from fusedformer.backends import cpu
from fusedformer.backends.cpu import extension
from fusedformer.reference.tolerance import largest_error, tolerance

SEED = 1234
FASTEST_CPU = f"cpu-{extension.active_instruction_set()}"


def heavy(*values):
    """A case with too many programs for Triton's interpreter."""
    return pytest.param(*values, marks=pytest.mark.heavy)


def assert_same_answer(actual, eager, exact, what="output", or_error=0.0):
    assert (actual.shape, actual.dtype) == (eager.shape, eager.dtype), what
    error, allowed = largest_error(actual, exact), max(tolerance(eager, exact), or_error)
    assert error <= allowed, f"{what}: error {error:.3g} exceeds {allowed:.3g}"


@contextmanager
def plain_torch():
    """torch without its fast paths, which have some of the faults that are tested for."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def as_outputs(result):
    return [x for x in result if x is not None] if isinstance(result, (tuple, list)) else [result]


def conform(fused, eager, *inputs, frozen=(), layout="contiguous", flash=False):
    """`fused` gives what `eager` gives, with and without gradients, and changes no input.

    `frozen` lists inputs that need no gradient. `layout` arranges the incoming gradients. With
    `flash`, a half-precision gradient may instead have twice the error of torch's fused attention.
    """

    def run(function, convert, grads=None):
        args = [convert(x.detach()) if is_float(x) else x for x in inputs]
        leaves = {
            i: x.requires_grad_() for i, x in enumerate(args) if is_float(x) and i not in frozen
        }
        torch.manual_seed(SEED)
        outputs = as_outputs(function(*args))
        grads = grads or [arrange(torch.randn_like(out), layout) for out in outputs]
        named = {f"output {i}": out.detach() for i, out in enumerate(outputs)}
        pairs = [
            (out, convert(grad))
            for out, grad in zip(outputs, grads, strict=True)
            if out.requires_grad
        ]
        if pairs:
            before = [grad.clone() for grad in grads]
            outs, incoming = zip(*pairs, strict=True)
            found = torch.autograd.grad(
                outs, list(leaves.values()), incoming, materialize_grads=True
            )
            named |= {f"gradient {i}": grad for i, grad in zip(leaves, found, strict=True)}
            assert all(map(torch.equal, grads, before)), "an incoming gradient was overwritten"
        return named, grads

    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    originals = [x.clone() for x in tensors]
    actual, grads = run(fused, lambda x: x)
    with torch.no_grad():
        torch.manual_seed(SEED)
        inferred = as_outputs(fused(*inputs))
    assert all(map(torch.equal, tensors, originals)), "an input was overwritten"
    with plain_torch():
        rounded, _ = run(eager, lambda x: x, grads)
        exact, _ = run(eager, torch.Tensor.double, grads)
    assert actual.keys() == rounded.keys()
    by_torch = {}
    if flash and tensors[0].dtype in (torch.float16, torch.bfloat16):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            by_torch, _ = run(eager, lambda x: x, grads)
    # SDPA's float32 kernel for GPUs misses the rule itself. What calls it is held to its error.
    if backends.forced == "torch" and tensors[0].is_cuda and tensors[0].dtype is torch.float32:
        with suppress(RuntimeError):  # it refuses some layouts
            for name, own in run(eager, lambda x: x, grads)[0].items():
                if largest_error(own, exact[name]) > largest_error(rounded[name], exact[name]):
                    rounded[name] = own
    for name in actual:
        is_relaxed = name in by_torch and name.startswith("gradient")
        allowed = 2 * largest_error(by_torch[name], exact[name]) if is_relaxed else 0.0
        assert_same_answer(actual[name], rounded[name], exact[name], name, allowed)
    for index, out in enumerate(inferred):
        name = f"output {index}"
        assert_same_answer(out, rounded[name], exact[name], f"{name} without gradients")


LAYOUTS = ["contiguous", "transposed", "reversed", "sliced", "misaligned", "broadcast"]
layouts = st.sampled_from(LAYOUTS)


def arrange(x, layout):
    """`x` with other strides. "broadcast" also repeats its values along the first dimension."""
    if x is None or x.dim() == 0 or x.numel() == 0 or layout == "contiguous":
        return x
    if layout == "transposed":
        return x.mT.contiguous().mT if x.dim() > 1 else x
    if layout == "reversed":
        order = list(reversed(range(x.dim())))
        return x.permute(order).contiguous().permute(order)
    if layout == "broadcast":
        return x[:1].expand(x.shape)
    # NaN around the values shows any read beyond them.
    fill = torch.nan if x.is_floating_point() else True
    if layout == "sliced":
        return x.new_full((*x.shape[:-1], 2 * x.shape[-1] + 1), fill)[..., 1::2].copy_(x)
    return x.new_full((*x.shape[:-1], x.shape[-1] + 3), fill)[..., 1:-2].copy_(x)


class _KeepingFloat64(torch.overrides.TorchFunctionMode):
    """Many models cast to float32 for a norm or a softmax, which would round the exact answer."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widen(x):
            return torch.float64 if x is torch.float32 else x

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{key: widen(x) for key, x in (kwargs or {}).items()})


def conform_modules(fused, stock, run):
    """`run(module, convert)` gives the same outputs and weight gradients for both modules.

    It must pass each floating-point input through `convert`.
    """

    def results(module, convert):
        module.zero_grad()
        outputs = as_outputs(run(module, convert))
        named = {f"output {i}": out.detach() for i, out in enumerate(outputs)}
        if any(out.requires_grad for out in outputs):
            sum(
                (out * torch.arange(out.numel(), device=out.device).view(out.shape).sin()).sum()
                for out in outputs
            ).backward()
            # As one vector: a key's bias has a gradient of zero, against which no error is small.
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters()]
            named["gradients"] = torch.cat([grad.flatten() for grad in grads])
        return named

    actual = results(fused, lambda x: x)
    with plain_torch():
        rounded = results(stock, lambda x: x)
        twin = copy.deepcopy(stock).double()
        with _KeepingFloat64():
            exact = results(twin, torch.Tensor.double)
    assert actual.keys() == rounded.keys()
    for name in actual:
        assert_same_answer(actual[name], rounded[name], exact[name], name)


@contextmanager
def kernel_calls():
    """Lists the (name, first input's shape) of each kernel that runs inside the block. The layer
    loop counts as one "layer" for each that it runs, and a pooled one with its output's shape."""
    calls, loops, run_layers = [], [], cpu.layers

    def noting(x, weights, codes, numbers, begin, end, *rest):
        run_layers(x, weights, codes, numbers, begin, end, *rest)
        count = (codes[begin:end, 0] == 0).sum()
        loops.append([tuple(x.shape)] * (count - 1) + [tuple(rest[-1].shape)])

    with (
        patch.object(cpu, "layers", noting),
        torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
        ) as profile,
    ):
        yield calls
    # `profile.events()` would take ten times as long as the block, to build a tree of them all.
    events = profile.profiler.kineto_results.events()
    ours = [x for x in events if x.name().startswith("fusedformer::") and x.name().endswith("_cpu")]
    for event in sorted(ours, key=lambda x: x.start_ns()):
        name = event.name().removeprefix("fusedformer::").removesuffix("_cpu")
        if name == "layers":
            calls += [("layer", shape) for shape in loops.pop(0)]
        else:
            calls.append((name, tuple(event.shapes()[0])))


def nodes_behind(out):
    seen, waiting = set(), [out.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (following for following, _ in node.next_functions)
    return Counter(node.name() for node in seen)


def assert_same_but_for_a_step(found, expected):
    """For int8. Float rounding now and then moves one input by a step, which then redraws the
    rounding of all that follows in its sample."""
    errors = (found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert errors.min() < 1e-4
    assert errors.max() < 0.05


def randomize(module):
    """Fresh biases and norms are zeros and ones, which would hide a mix-up among them."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) / 4)
    return module


def skip_on_torch(reason):
    """For what our kernels promise, and torch's own do not keep."""
    if backends.forced == "torch":
        pytest.skip(f"torch's kernel {reason}")
