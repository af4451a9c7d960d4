import pytest
import torch

from conformance import assert_same_answer


@pytest.mark.parametrize("wrong", [1.00001, torch.nan, torch.inf])
def test_the_rule_rejects(wrong):
    exact = torch.ones(2, dtype=torch.float64)
    with pytest.raises(AssertionError, match="exceeds"):
        assert_same_answer(torch.tensor([1, wrong]), exact.float(), exact)


def test_the_rule_allows_twice_eagers_error_and_four_steps():
    exact = torch.ones(1, dtype=torch.float64)
    step = torch.finfo(torch.float32).eps
    eager = torch.tensor([1 + step])
    assert_same_answer(torch.tensor([1 + 6 * step]), eager, exact)
    with pytest.raises(AssertionError, match="exceeds"):
        assert_same_answer(torch.tensor([1 + 7 * step]), eager, exact)
