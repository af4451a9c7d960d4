"""The int8 kernels equal their reference bit for bit, in every form that this processor has."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusedformer as ff
from conformance import LAYOUTS, arrange, kernel_calls
from fusedformer.backends import cpu
from fusedformer.ops.arguments import ACTIVATION_CODES
from fusedformer.ops.int8_linear import Int8Rows, int8_linear
from fusedformer.ops.int8_packing import MOST_INPUTS, balance, pack, quantize_weight, unpack
from fusedformer.reference import int8 as reference

SETS = cpu.extension.instruction_sets()


@pytest.fixture(
    autouse=True,
    params=[(name, dot) for name in SETS for dot in ("dot", "plain")],
    ids=lambda x: f"cpu-{x[0]}-{x[1]}",
)
def _form(request):
    name, form = request.param
    if not SETS[name]:
        pytest.skip(f"this processor has no {name}")
    with ff.instruction_set(name):
        if form == "dot" and not cpu.extension.uses_int8_dot():
            pytest.skip(f"this processor has no dot product for {name}")
        before = cpu.extension.allow_int8_dot(form == "dot")
        yield
        cpu.extension.allow_int8_dot(before)


def random_weight(outputs, inputs):
    return quantize_weight(
        torch.randn(outputs, inputs), torch.randn(inputs), torch.rand(inputs) + 1
    )


def product(x, weight, *rest, first=0, count=None):
    rows = Int8Rows(pack(weight), first, count or len(weight.values), weight.inputs)
    return int8_linear(x, rows, *rest)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        (0, 64, 16),
        (1, 1, 1),
        (1, 768, 768),
        (5, 7, 33),
        (13, 384, 200),
        (14, 769, 65),
        (31, 576, 192),
        (3, 64 * 2 * 5 * 7, 20),
        (300, 3072, 80),
        (1100, 128, 144),
    ],
)
def test_a_product_equals_the_reference(rows, inputs, outputs):
    x, weight, bias = (
        torch.randn(rows, inputs),
        random_weight(outputs, inputs),
        torch.randn(outputs),
    )
    with kernel_calls() as calls:
        found = product(x, weight, bias)
    assert calls == [("int8_linear", (rows, inputs))]
    assert_same(found, reference.linear(x, weight, bias, 0, None))


@given(st.integers(1, 40), st.integers(1, 300), st.integers(0, 70), st.integers(1, 150))
def test_any_outputs_of_any_shape_equal_the_reference(rows, inputs, first, count):
    x, weight = torch.randn(inputs, rows).t(), random_weight(first + count + 3, inputs)
    expected = reference.linear(x, reference.some_outputs(weight, first, count), None, 0, None)
    assert_same(product(x, weight, first=first, count=count), expected)


@pytest.mark.parametrize("inputs", [256, MOST_INPUTS])
def test_the_largest_values_neither_saturate_nor_overflow(inputs):
    x = reference.rotate(torch.tensor([[127.0], [-127]]).repeat(1, inputs)) / reference.gain(inputs)
    values = torch.tensor([[127], [-127]], dtype=torch.int8).repeat(1, inputs)
    ones, zeros = torch.ones(inputs), torch.zeros(inputs)
    weight = reference.Quantized(inputs, zeros, ones, values, ones[:2], zeros[:2])
    assert_same(product(x, weight), torch.tensor([[1.0, -1], [-1, 1]]) * 127 * 127 * inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("activation", ["gelu", "relu", None])
def test_the_epilogue_in_every_dtype(dtype, activation):
    x, bias, gate = (torch.randn(size).to(dtype) for size in ((2, 300, 96), 50, (2, 300, 50)))
    weight = quantize_weight(torch.randn(50, 96) / 10)
    expected = reference.linear(x, weight, bias, ACTIVATION_CODES[activation], gate)
    found = product(x, weight, bias, activation, gate)
    assert found.dtype is dtype
    compared = torch.float32 if dtype is torch.float64 else dtype
    torch.testing.assert_close(found.to(compared), expected.to(compared))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("column", [0, 77, 383])
def test_a_value_that_is_not_finite_shows_in_its_row_alone(value, column):
    x, weight = torch.randn(5, 384), random_weight(20, 384)
    expected = product(x, weight).index_fill(0, torch.tensor(2), torch.nan)
    x[2, column] = value
    assert_same(product(x, weight), expected)


def test_strided_rows_and_none():
    weight, x = random_weight(20, 70), torch.randn(5, 70)
    for layout in LAYOUTS:
        assert_same(
            product(arrange(x, layout), weight), product(arrange(x, layout).contiguous(), weight)
        )
    far_apart = torch.empty(2**31 + 70, dtype=torch.float16).as_strided((2, 70), (2**31, 1))
    assert_same(product(far_apart.copy_(x[:2]), weight), product(x[:2].half(), weight))
    assert product(x[:0], weight).shape == (0, 20)


def test_rows_of_zeros_give_zeros():
    x, weight = torch.randn(3, 100), torch.randn(4, 100)
    x[1], weight[2] = 0, 0
    is_zero = product(x, quantize_weight(weight)) == 0
    assert torch.equal(is_zero, x @ weight.T == 0)


@pytest.mark.parametrize("outlier", [1e3, 3e38])
@pytest.mark.parametrize("size", [1e-20, 1])
def test_an_outlier_or_a_tiny_row_is_as_exact_as_any(outlier, size):
    x, weight = torch.randn(8, 768) * size, torch.randn(64, 768) / 100
    x[:4, 5] = outlier * size
    expected = x.double() @ weight.double().T
    error = (product(x, quantize_weight(weight)) - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < 0.015


@pytest.mark.parametrize("zeros", [0, 1, 128])
def test_shifts_and_balance_keep_the_product_even_with_gains_of_zero(zeros):
    gains, shifts, weight = torch.rand(128) * 3, torch.randn(128) * 20, torch.randn(40, 128)
    gains[:zeros], weight[:, -1] = 0, 0
    x = torch.randn(9, 128) * gains + shifts
    quantized = quantize_weight(weight, shifts, balance([weight], gains))
    # The shifts, which are ten times the rest, cost nothing.
    assert (product(x, quantized) - x @ weight.T).norm() < 0.002 * (x @ weight.T).norm()
    assert (reference.dequantize(quantized) - weight).norm() < 0.015 * weight.norm()


def test_a_weight_is_quantised_as_the_reference_does_and_unpacks_whole():
    weight = torch.randn(37, 200)
    quantized = quantize_weight(weight)
    signs = quantized.factors.sign()
    assert_same(quantized[3:5], reference.quantize_rows(weight, quantized.shifts, signs))
    assert_same(unpack(pack(quantized)), quantized)


def test_a_malformed_call_is_refused():
    packed, x, out = pack(random_weight(16, 64)), torch.randn(2, 64), torch.empty(2, 16)
    huge = packed.clone()
    huge[:8] = 127
    for given_x, given_packed, first in [
        (x[:, :63], packed, 0),
        (x, packed[:-64], 0),
        (x, packed[:8], 0),
        (x, packed.float(), 0),
        (x, huge, 0),
        (x, packed, 1),
        (x, packed, -1),
    ]:
        with pytest.raises(ValueError, match="packed"):
            cpu.int8_linear(given_x, given_packed, first, None, 0, None, out)
