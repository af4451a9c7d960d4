"""Valid calls with a few arguments spoiled give the right result or a clear error. `make
test-emulated` and `make test-sanitized` also check every address that they touch."""

from contextlib import suppress
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedformer as ff
from calls import CALLS, call, inputs, results
from conformance import FASTEST_CPU, LAYOUTS, arrange, assert_same_answer
from fusedformer import backends
from fusedformer.ops.arguments import ArgumentError
from tiny_models import pair

DTYPES = [*backends.DTYPES, torch.float64, torch.bool, torch.int32, torch.int64]
often = settings(max_examples=4 * settings.default.max_examples)


def spoiled(draw, x):
    """`x` with another size, rank, layout or dtype."""
    shape = list(x.shape)
    change = draw(st.sampled_from(["size", "size", "rank", "layout", "dtype", "expanded"]))
    if change == "layout":
        return arrange(x, draw(st.sampled_from(LAYOUTS)))
    if change == "dtype":
        return x.to(draw(st.sampled_from(DTYPES)))
    if change == "expanded":
        return x.new_ones(()).expand(shape)
    if change == "rank" or not shape:
        shape = draw(
            st.sampled_from([shape[1:], shape[:-1], [1, *shape], [2, *shape], [*shape, 1]])
        )
    else:
        axis = draw(st.integers(0, len(shape) - 1))
        shape[axis] = draw(
            st.sampled_from([0, 1, max(shape[axis] - 1, 0), shape[axis] + 1, 2 * shape[axis]])
        )
    return (torch.randn(shape, device=x.device) / 2).to(x.dtype)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "device", [FASTEST_CPU, "cuda-emulated-upwards", "cuda-gpu", "triton-gpu"], indirect=True
)
@often
@given(data=st.data())
def test_public_ops(name, device, data, monkeypatch):
    monkeypatch.undo()  # the reference is needed here
    torch.manual_seed(0)
    tensors = inputs(name, device=device, dtype=data.draw(st.sampled_from(backends.DTYPES)))
    shapes = [x.shape[:1] for x in tensors]
    for index in data.draw(st.sets(st.integers(0, len(tensors) - 1), min_size=1, max_size=2)):
        tensors[index] = spoiled(data.draw, tensors[index])
    if name == "varlen_attention" and tensors[0].dim() == 0:
        return

    def run(convert=lambda x: x):
        with torch.no_grad():
            return call(name, ff)(*(convert(x) if x.is_floating_point() else x for x in tensors))

    try:
        with ff.backend("reference"):
            eager = run()
    except (ArgumentError, ValueError):
        with pytest.raises(ValueError, match=r"must|expected"):
            run()
        return
    if name == "varlen_attention" and device == "cuda" and shapes != [x.shape[:1] for x in tensors]:
        run()  # a GPU does not read the offsets back, so it cannot refuse them
    elif name == "rotary" and any(x.dtype == torch.float64 for x in tensors):
        with pytest.raises(RuntimeError, match=r"cannot serve.*float64"):
            run()
    elif eager.dtype != torch.float64:
        with ff.backend("reference"):
            exact = run(torch.Tensor.double)
        assert_same_answer(run(), eager, exact)


def private_calls(backend, device, dtype):
    """(kernel, arguments) of each call of a private op in a pass over all the public ones."""
    module, calls = backends.kernels(backend), []

    def recording(kernel, *args):
        calls.append((kernel, args))
        return kernel(*args)

    with pytest.MonkeyPatch.context() as patch:
        for attribute, kernel in list(vars(module).items()):
            if getattr(kernel, "__name__", "") == "run":
                patch.setattr(module, attribute, partial(recording, kernel))
        layer = ff.nn.TransformerEncoder(
            ff.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 1
        )
        x, pads = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
        for name in CALLS:
            tensors = inputs(name, device=device, dtype=dtype)
            results(call(name, ff, 0.1), tensors)
            call(name, ff)(*tensors)
        with torch.no_grad():
            for mask in (pads, pads.flip(1)):
                layer.to(device, dtype).eval()(
                    x.to(device, dtype), src_key_padding_mask=mask.to(device)
                )
            decoder = ff.nn.TransformerDecoderLayer(16, 2, 24, norm_first=True)
            decoder.to(device, dtype).eval()(*[x.to(device, dtype)] * 2)
            generator = pair("Qwen3ForCausalLM", head_dim=8)[0].to(device, dtype)
            generator.generate(torch.tensor([[3, 4]]), min_new_tokens=2, max_new_tokens=2)
        layer.train()(x.to(device, dtype)).sum().backward()
        if backend == "cpu":
            ff.quantize(torch.nn.Linear(32, 40))(torch.randn(3, 32))
            with torch.no_grad():
                ff.quantize(layer)(x.to(dtype))
    if backend == "cpu" or dtype != torch.float32:  # CUDA's layer loop takes half precision
        kernel, args = next(x for x in calls if len(x[1]) == 20 and x[1][8] is not None)
        pooled = 0, False, torch.arange(3, device=device), None, None, args[-1][:, :2]
        calls.append((kernel, (*args[:14], *pooled)))
    return calls


def spoiled_argument(draw, value):
    if isinstance(value, torch.Tensor):
        if not value.is_floating_point() and value.dim() == 1 and draw(st.booleans()):
            offsets = st.lists(
                st.integers(-3, 20) | st.just(2**31 - 1), min_size=len(value), max_size=len(value)
            )
            return value.new_tensor(draw(offsets))
        if value.dtype == torch.int64 and value.dim() == 2 and draw(st.booleans()):  # a program
            place = draw(st.integers(0, value.numel() - 1))
            value.view(-1)[place] = draw(st.integers(-2, 20) | st.just(2**62))
            return value
        return None if draw(st.integers(0, 7)) == 0 else spoiled(draw, value)
    if isinstance(value, (list, tuple)):
        values, index = list(value), draw(st.integers(0, max(len(value) - 1, 0)))
        old = value[index] if value else None
        new = spoiled(draw, old.detach()) if torch.is_tensor(old) else spoiled_argument(draw, old)
        values[index : index + 1] = [new] * draw(st.integers(0, 2))
        return values
    if value is None:
        return torch.randn(draw(st.lists(st.integers(0, 24), max_size=4)))
    if isinstance(value, bool):
        return not value
    return draw(
        st.sampled_from([-1, 0, 1, 2, 7, 99, 2**31, 2**62])
        if isinstance(value, int)
        else st.floats()
    )


@pytest.mark.parametrize("device", [FASTEST_CPU, "cuda-emulated-upwards"], indirect=True)
def test_private_ops(device, dtype):
    calls, outcomes = private_calls(backends.forced, device, dtype), set()
    assert len({kernel for kernel, _ in calls}) >= 10

    @settings(max_examples=60 * settings.default.max_examples)
    @given(data=st.data())
    def fuzz(data):
        kernel, args = calls[data.draw(st.integers(0, len(calls) - 1))]
        args = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in args]
        for index in data.draw(st.sets(st.integers(0, len(args) - 1), min_size=1, max_size=2)):
            args[index] = spoiled_argument(data.draw, args[index])
        outcome = "refused"
        # torch itself raises the RuntimeError, for what the schema does not allow.
        with suppress(ValueError, RuntimeError, MemoryError):
            kernel(*args)
            outcome = "ran"
        outcomes.add(outcome)

    fuzz()
    assert outcomes == {"ran", "refused"}
