"""A large table's gradient on a CPU is torch's, to the bit."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fusedformer as ff


def tables(**options):
    stock = nn.Embedding(1 << 16, 64, **options)
    return ff.fuse(copy.deepcopy(stock)), stock


@pytest.mark.parametrize("padding_idx", [None, 0, -1])
@pytest.mark.parametrize("shape", [(), (0,), (3, 50)], ids=str)
def test_the_same_bits(dtype, padding_idx, shape):
    fused, stock = tables(padding_idx=padding_idx, dtype=dtype)
    ids, grad = torch.randint(-2, 9, shape) % (1 << 16), torch.randn(*shape, 64).to(dtype)
    found, expected = fused(ids.int()), stock(ids)
    assert "Lookup" in found.grad_fn.name()
    assert torch.equal(found.mul_(2), expected.mul_(2))
    found.backward(grad)
    expected.backward(grad)
    assert torch.equal(fused.weight.grad, stock.weight.grad)


@pytest.mark.parametrize("option", ["sparse", "scale_grad_by_freq", "max_norm"])
def test_other_options_are_left_to_torch(option):
    fused, stock = tables(**{option: 1.0 if option == "max_norm" else True})
    for table in (fused, stock):
        table(torch.tensor([4, 4, 7])).sum().backward()
    torch.testing.assert_close(fused.weight.grad, stock.weight.grad)


def test_second_order_and_batched_gradients():
    def gradients(table):
        out = table(torch.tensor([4, 4, 7]))
        (first,) = torch.autograd.grad(out.pow(3).sum(), table.weight, create_graph=True)
        (second,) = torch.autograd.grad(first.pow(2).sum(), table.weight, retain_graph=True)
        many = torch.arange(2.0).view(2, 1, 1).expand(2, 3, 64)
        return second, torch.autograd.grad(out, table.weight, many, is_grads_batched=True)

    torch.testing.assert_close(*map(gradients, tables()))


def test_it_is_pickled_compiled_and_unfused():
    fused, stock = tables()
    ids = torch.tensor([1, 2])
    assert torch.equal(pickle.loads(pickle.dumps(fused))(ids), stock(ids))
    assert torch.equal(torch.compile(fused, fullgraph=True, backend="eager")(ids), stock(ids))
    with pytest.raises(IndexError, match="out of range"):
        fused(torch.tensor([1 << 16]))
    assert type(ff.unfuse(fused)) is nn.Embedding
