import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import eager
import fusedformer as ff
from conformance import conform, heavy, kernel_calls
from fusedformer import backends
from fusedformer.backends import tiled_loss
from fusedformer.cli.memory import peak_bytes
from fusedformer.ops.cross_entropy import wide_loss


def targets(rows, classes, device="cpu"):
    """Every third is ignored."""
    target = torch.randint(classes, (rows,), device=device)
    target[1::3] = -100
    return target


def check(x, linear_weight, bias, target, weight=None, frozen=(), **options):
    def on(ops):
        return lambda x, w, b, weight: ops.linear_cross_entropy(
            x, w, target, linear_bias=b, weight=weight, **options
        )

    conform(on(ff), on(eager), x, linear_weight, bias, weight, frozen=(3, *frozen))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("is_weighted", "smoothing"), [(False, 0.0), (True, 0.0), (True, 0.2)])
def test_options_over_several_tiles(randn, device, reduction, is_weighted, smoothing, monkeypatch):
    monkeypatch.setattr(tiled_loss, "_MOST_LOGITS", 3 * 40)
    weight = randn(40).abs() if is_weighted else None
    tensors = randn(11, 16), randn(40, 16) / 4, randn(40), targets(11, 40, device), weight
    check(*tensors, reduction=reduction, label_smoothing=smoothing)


@pytest.mark.parametrize(
    ("rows", "width", "classes"), [(1, 1, 2), (3, 8, 4500), (4, 8, 4608), heavy(1100, 24, 300)]
)
def test_sizes(randn, device, rows, width, classes):
    check(randn(rows, width), randn(classes, width), None, targets(rows, classes, device))


@pytest.mark.parametrize("frozen", [(0,), (1, 2), (0, 1)])
def test_frozen_inputs(randn, device, frozen):
    check(randn(5, 8), randn(9, 8), randn(9), targets(5, 9, device), frozen=frozen)


def test_stored_logits_that_are_huge_or_forbidden(randn, device):
    logits, target = randn(6, 70) * 300, targets(6, 40, device)
    logits[:, 40:] = -math.inf
    conform(
        lambda x: wide_loss(x, None, None, target, None, "mean", -100, 0.0).to(x.dtype),
        lambda x: F.cross_entropy(x, target),
        logits,
    )


@pytest.mark.parametrize("rows", [0, 3])
def test_the_mean_of_nothing_is_nan_with_gradients_of_zero(device, rows):
    x, weight = (torch.randn(n, 8, device=device, requires_grad=True) for n in (rows, 5))
    loss = ff.linear_cross_entropy(x, weight, torch.full((rows,), -100, device=device))
    loss.backward()
    assert loss.isnan()
    assert not x.grad.any()
    assert not weight.grad.any()


@pytest.mark.parametrize("stray", [-1, 9, 2**40])
def test_a_target_that_is_no_class(device, stray):
    if backends.forced in ("torch", "reference"):
        pytest.skip("this calls a kernel")
    logits, target = torch.randn(3, 9, device=device), torch.tensor([1, stray, -100], device=device)
    losses, grad = logits.new_empty(3), torch.empty_like(logits)
    kernels = backends.kernels(backends.forced)
    kernels.cross_entropy(logits, target, logits[0].abs(), None, losses, grad, -100, 0.0)
    assert losses.isnan().tolist() == grad.isnan().any(1).tolist() == [False, True, False]
    assert not grad[2].any()
    if logits.is_cpu:
        with pytest.raises(IndexError, match=f"from 0 to 8.*but holds {stray}"):
            ff.linear_cross_entropy(logits, torch.randn(9, 9), target)


def test_float16_keeps_small_probabilities_under_a_loss_scale():
    x, weight = torch.randn(4, 8).half(), (torch.randn(3000, 8) * 2).half().requires_grad_()
    target = targets(4, 3000)
    found, expected = (
        torch.autograd.grad(ops.linear_cross_entropy(x, weight, target).float() * 1024, weight)[0]
        for ops in (ff, eager)
    )
    assert (found == 0).sum() < 1.1 * (expected == 0).sum()


def test_a_sum_takes_three_products_of_the_labelled_rows_and_can_go_back_twice():
    x, weight = (torch.randn(n, 8, requires_grad=True) for n in (30, 50))
    with kernel_calls() as calls:
        loss = ff.linear_cross_entropy(x, weight, targets(30, 50))
        first = torch.autograd.grad(loss * 2, (x, weight), retain_graph=True)
        second = torch.autograd.grad(loss * 2, (x, weight))
    assert calls == [
        ("linear", (20, 8)),
        ("cross_entropy", (20, 50)),
        ("matmul", (50, 20)),
        ("products_backward", (20, 8)),
    ]
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("rows", "is_ours"), [(30, False), (11_000, True)])
def test_few_logits_are_left_to_torch(reduction, rows, is_ours, monkeypatch):
    monkeypatch.undo()
    options = {"target": targets(rows, 50), "reduction": reduction, "label_smoothing": 0.1}
    with kernel_calls() as calls:
        conform(
            *(partial(ops.linear_cross_entropy, **options) for ops in (ff, eager)),
            *(torch.randn(n, 8) for n in (rows, 50)),
        )
    assert bool(calls) == is_ours


def test_compiled_with_early_gradients():
    x, weight = (torch.randn(n, 8, requires_grad=True) for n in (30, 50))
    target = targets(30, 50)
    compiled = torch.compile(ff.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    found, expected = (
        torch.autograd.grad(function(x, weight, target), (x, weight))
        for function in (compiled, eager.linear_cross_entropy)
    )
    torch.testing.assert_close(found, expected)


def test_memory_does_not_grow_with_the_logits():
    def peak(rows):
        x, weight = (torch.randn(n, 4, requires_grad=True) for n in (rows, 2000))
        target = torch.randint(2000, (rows,))
        return peak_bytes(lambda: ff.linear_cross_entropy(x, weight, target).backward(), x.device)

    assert peak(5120) < 1.1 * peak(512)


def test_torchs_other_shapes():
    x, weight, bias = torch.randn(4, 8), torch.randn(5, 2, 3, 8), torch.randn(5, 2, 3)
    target = torch.randint(5, (4, 2, 3))
    logits = torch.einsum("nd,cijd->ncij", x, weight) + bias
    found = ff.linear_cross_entropy(x, weight, target, linear_bias=bias, reduction="none")
    torch.testing.assert_close(found, F.cross_entropy(logits, target, reduction="none"))
    one = ff.linear_cross_entropy(x[0], weight[:, 0, 0], target[0, 0, 0], reduction="none")
    torch.testing.assert_close(one, F.cross_entropy(weight[:, 0, 0] @ x[0], target[0, 0, 0]))


@pytest.mark.parametrize(
    "change",
    [
        {"input": torch.ones(3, 8, dtype=torch.int64)},
        {"linear_weight": torch.ones(5, 7)},
        {"linear_weight": torch.ones(0, 8)},
        {"linear_weight": None},
        {"linear_bias": torch.ones(4)},
        {"target": torch.ones(3, 5)},
        {"target": torch.ones(4, dtype=torch.int64)},
        {"weight": torch.ones(4)},
        {"weight": torch.ones(5, requires_grad=True)},
        {"reduction": "batchmean"},
        {"ignore_index": 0.5},
        {"label_smoothing": 2},
    ],
)
def test_an_invalid_argument_is_named(change):
    call = {"input": torch.ones(3, 8), "linear_weight": torch.ones(5, 8), "target": targets(3, 5)}
    with pytest.raises(ValueError, match=f"linear_cross_entropy: {next(iter(change))} must"):
        ff.linear_cross_entropy(**call | change)


def test_a_projection_onto_a_vocabulary_skips_rows_whose_gradient_is_zero(monkeypatch):
    monkeypatch.setattr("fusedformer.backends.cpu._LEAST_WIDTH", 16)
    keep = torch.zeros(2, 6, 200)
    keep[0, 1], keep[1, 2, 7], keep[1, 5, 3] = 1, -1, 1
    tensors = torch.randn(2, 6, 16), torch.randn(200, 16), torch.randn(200)
    with kernel_calls() as calls:
        conform(lambda *x: ff.linear(*x) * keep, lambda *x: F.linear(*x) * keep, *tensors)
    assert ("products_backward", (3, 16)) in calls
