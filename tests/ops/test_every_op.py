"""What holds for all ops, on every backend."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import eager
import fusedformer as ff
from calls import CALLS, WITH_DROPOUT, call, inputs, results
from conformance import LAYOUTS, arrange, assert_same_answer, conform, skip_on_torch

every_op = pytest.mark.parametrize("name", CALLS)


@every_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, dtype, name, layout):
    first, *rest = inputs(name, device=device, dtype=dtype)
    rest = [x if layout == "broadcast" else arrange(x, layout) for x in rest]
    conform(call(name, ff), call(name, eager), arrange(first, layout), *rest, layout=layout)


@every_op
def test_a_gradient_with_every_stride_zero(device, name):
    tensors = inputs(name, device=device, requires_grad=True)
    out = call(name, ff, 0.2)(*tensors)
    broadcast = torch.autograd.grad(out.sum(), tensors, retain_graph=True)
    torch.testing.assert_close(broadcast, torch.autograd.grad(out, tensors, torch.ones_like(out)))


@every_op
def test_nan_stays_in_its_sample(device, dtype, name):
    tensors = inputs(name, device=device, dtype=dtype)
    clean = call(name, ff)(*tensors).reshape(3, -1)
    tensors[0].view(3, -1)[1, 3] = torch.nan
    out = call(name, ff)(*tensors).reshape(3, -1)
    assert out[1].isnan().any()
    assert torch.equal(out[::2], clean[::2])


@every_op
@pytest.mark.heavy
def test_the_same_bits_on_every_run(device, name):
    tensors = inputs(name, samples=300, device=device)
    first = results(call(name, ff, 0.1), tensors)
    for _ in range(5):
        assert all(map(torch.equal, first, results(call(name, ff, 0.1), tensors)))


@every_op
@pytest.mark.heavy
def test_concurrent_callers(device, name):
    batches = [inputs(name, samples=n, device=device) for n in (1, 40, 7, 200)] * 3
    expected = [results(call(name, ff), tensors) for tensors in batches]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(
            list(pool.map(lambda x: results(call(name, ff), x), batches)), expected
        )


@every_op
@pytest.mark.parametrize("half_input", [False, True])
def test_autocast_gives_torchs_dtypes(device, name, half_input):
    if (device, name) == ("cuda", "varlen_attention"):
        skip_on_torch("for padded sequences rounds otherwise than that for one")
    tensors = inputs(name, device=device)
    if half_input:
        tensors[0] = tensors[0].bfloat16()

    def autocast(ops):
        return torch.autocast(device, dtype=torch.bfloat16)(call(name, ops))

    exact = results(call(name, eager), [x.double() for x in tensors])
    for index, answers in enumerate(
        zip(results(autocast(ff), tensors), results(autocast(eager), tensors), exact, strict=True)
    ):
        assert_same_answer(*answers, what=f"result {index}")


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_dropout_draws_new_masks_repeatably(device, name):
    function, tensors = call(name, ff, 0.5), inputs(name, device=device)
    torch.manual_seed(1)
    first, second = function(*tensors), function(*tensors)
    torch.manual_seed(1)
    assert torch.equal(function(*tensors), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_dropout_of_everything_and_of_nothing(device, name):
    tensors = inputs(name, device=device)
    conform(call(name, ff, 1.0), call(name, eager, 1.0), *tensors)
    state = torch.get_rng_state()
    call(name, ff, 0.0)(*tensors)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_masks_look_independent(device, p):
    def mask():
        ones = torch.ones(1024, 1024, device=device)
        return (ff.add_rms_norm(ones, None, dropout_p=p, return_sum=True)[1] == 0).double()

    first, second = ((mask() - p) / (p * (1 - p)) ** 0.5 for _ in range(2))
    # Each statistic is in standard deviations of what independent draws would give.
    assert abs(first.mean()) * 1024 < 4.5
    assert abs((first * second).mean()) * 1024 < 4.5
    for axis in (0, 1):
        assert 0.9 < first.mean(axis).std() * 32 < 1.1
        for shift in (1, 2, 16, 512):
            assert abs((first * first.roll(shift, axis)).mean()) * 1024 < 6
    for matrix in (first, first.T):
        assert (matrix @ matrix.T).triu(1).abs().max() / 32 < 7


@every_op
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_the_same_masks(device, name, use_reentrant):
    def gradients(function):
        torch.manual_seed(3)
        tensors = inputs(name, device=device, requires_grad=True)
        function(*tensors).square().sum().backward()
        return [x.grad for x in tensors]

    plain = call(name, ff, 0.3)
    checkpointed = gradients(
        lambda *x: torch.utils.checkpoint.checkpoint(plain, *x, use_reentrant=use_reentrant)
    )
    assert all(map(torch.equal, checkpointed, gradients(plain)))
