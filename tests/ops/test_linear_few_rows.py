"""Decoding with GPT-2's layout of weights, for which the CPU has a method of its own."""

import pytest

import eager
import fusedformer as ff
from conformance import conform

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(1, 3072, 70), (4, 131, 4133), (17, 7, 33), (23, 260, 1)]
)
def test_transposed_weights(randn, tokens, inputs, outputs):
    conform(
        lambda x, weight, bias: ff.linear(x, weight.t(), bias, "gelu_tanh"),
        lambda x, weight, bias: eager.linear(x, weight.t(), bias, "gelu_tanh"),
        randn(tokens, inputs),
        randn(inputs, outputs, scale=inputs**-0.5),
        randn(outputs),
    )
