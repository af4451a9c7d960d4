"""More than 2^31 elements. Inputs are broadcast or untouched, so only an output takes memory."""

import pytest
import torch

import eager
import fusedformer as ff
from conformance import FASTEST_CPU
from fusedformer.ops.rotary import rotary

pytestmark = pytest.mark.large
FAST = [FASTEST_CPU, "triton-gpu", "cuda-gpu"]

ROWS, WIDTH = 2**21 + 3, 1024


@pytest.mark.parametrize(
    "function",
    [
        lambda ops, x: ops.softmax(x),
        lambda ops, x: ops.add_layer_norm(x, x),
        lambda ops, x: ops.linear(x[:, :2], x[:1, :1].expand(WIDTH, 2), x[0], "relu"),
        lambda ops, x: ops.attention(x[:1, :2].expand(8 * len(x), 2), x[:1, :2], x[:1, :128]).view(
            x.shape
        ),
        lambda ops, x: (rotary if ops is ff else ops.rotary)(x[None], *[x[None, :, :64]] * 2)[0],
    ],
    ids=["softmax", "add_layer_norm", "linear", "attention", "rotary"],
)
@pytest.mark.parametrize("device", FAST, indirect=True)
def test_outputs_past_32_bit_indices(device, function):
    x = torch.randn(1, WIDTH, dtype=torch.float16, device=device).expand(ROWS, WIDTH)
    out = function(ff, x)
    assert out.numel() > 2**31
    rows = [0, ROWS // 2, ROWS - 1]
    torch.testing.assert_close(out[rows], function(eager, x[rows]), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    "device", [*FAST, "triton-interpreted", "cuda-emulated-upwards"], indirect=True
)
def test_inputs_whose_rows_lie_2_to_the_31_elements_apart(device):
    def far_apart():
        storage = torch.empty(2**31 + 64, dtype=torch.float16, device=device)
        return storage.as_strided((2, 64), (2**31, 1)).copy_(torch.randn(2, 64))

    x = far_apart()
    for function in (
        ff.softmax,
        lambda x: ff.linear(x, x),
        lambda x: ff.attention(x, x, x),
        lambda x: ff.add_rms_norm(x, x),
        lambda x: ff.attention(x, x, x, window_size=(0, 1)),
        lambda x: rotary(x[None], x[None], x[None]),
        lambda x: ff.linear_cross_entropy(x, x, torch.tensor([1, 0], device=device)),
    ):
        assert torch.equal(function(x), function(x.contiguous()))
