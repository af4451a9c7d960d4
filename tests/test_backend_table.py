import pytest
import torch

from fusedformer import backends

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ((9, 0), torch.bfloat16, "triton"),
        ((8, 6), torch.float32, "triton"),
        ((9, 0), torch.float64, "reference"),
        ((7, 5), torch.float16, "reference"),
    ],
)
def test_a_gpus_default(capability, dtype, expected, monkeypatch):
    monkeypatch.setattr(backends, "_capability", lambda _: capability)
    assert backends.choose("op", torch.device("cuda", 0), dtype) == expected
