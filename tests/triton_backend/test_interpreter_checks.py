"""The stricter interpreter catches the faults that it claims to."""

import os

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="a GPU is used")


@triton.jit
def faulty(source, result, FAULT: tl.constexpr):
    lanes = tl.arange(0, 8)
    mine = tl.program_id(0) * 8 + lanes
    if FAULT == "access outside":
        values = tl.load(source + mine + 1)
    elif FAULT == "without `other`":
        values = tl.load(source + mine, lanes < 4)
    elif FAULT == "race on a read":
        values = tl.load(result + 15 - mine)
    else:
        values = tl.load(source + mine)
    tl.store(result + (lanes if FAULT == "race on a write" else mine), values)


@pytest.mark.parametrize(
    "fault", ["access outside", "without `other`", "race on a read", "race on a write"]
)
def test_a_planted_fault(fault):
    source, result = torch.randn(16), torch.zeros(16)
    faulty[(2,)](source, result, None)
    assert torch.equal(source, result)
    with pytest.raises(triton.runtime.errors.InterpreterError, match=fault.partition(" on")[0]):
        faulty[(2,)](source, result, fault)
