"""What the Triton and the CUDA kernels both have to get right, beyond the shared suite."""

import pytest
import torch

import eager
import fusedformer as ff
from conformance import conform, conform_modules, randomize
from fusedformer import backends

pytestmark = pytest.mark.parametrize(
    "device",
    [
        "triton-interpreted",
        "triton-gpu",
        "cuda-gpu",
        "cuda-emulated-upwards",
        "cuda-emulated-downwards",
    ],
    indirect=True,
)


def test_packed_decoding(randn, device):
    cu_q, cu_k = torch.tensor([[0, 1, 1, 2, 3], [0, 300, 310, 310, 315]], device=device)

    def through(ops):
        return lambda q, k, v, bias: ops.varlen_attention(
            q, k, v, cu_q, cu_k, 1, 300, relative_bias=bias
        )

    conform(
        through(ff),
        through(eager),
        randn(3, 1, 16),
        randn(315, 1, 16),
        randn(315, 1, 16),
        randn(1, 300),
    )


@pytest.mark.parametrize("values", [[-5, 3, 99], [4, 2, 6], [0, 6, 6], [2**31 - 1, -(2**31), 7]])
def test_invalid_offsets_stay_in_bounds(device, values):
    """The interpreter checks every address. On a GPU the guard rows do."""
    rows = torch.full((2, 18, 1, 16), torch.nan, device=device)
    x, out = rows[0, 6:12].normal_(), rows[1, 6:12].zero_()
    cu_seq = torch.tensor(values, dtype=torch.int32, device=device)
    backends.kernels(backends.forced).attention_forward(
        x, x, x, None, cu_seq, cu_seq, None, out, None, 4, 4, 1.0, False, 0.0, -1, -1
    )
    assert out.isfinite().all()
    assert rows[1, :6].isnan().all()
    assert rows[1, 12:].isnan().all()


def test_a_transformer_trains(device):
    stock = randomize(torch.nn.Transformer(32, 2, 1, 1, 48, 0.0, batch_first=True)).to(device)
    fused = ff.nn.Transformer(32, 2, 1, 1, 48, 0.0, batch_first=True).to(device)
    fused.load_state_dict(stock.state_dict())
    source, target = torch.randn(2, 9, 32, device=device), torch.randn(2, 5, 32, device=device)
    pads = torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device)
    causal = torch.ones(5, 5, dtype=torch.bool, device=device).triu(1)

    def run(model, convert):
        return model(
            convert(source),
            convert(target),
            tgt_mask=causal,
            src_key_padding_mask=pads,
            memory_key_padding_mask=pads,
            tgt_is_causal=True,
        )

    conform_modules(fused, stock, run)


def test_under_torch_compile(device):
    def function(x, scale):
        return ff.add_layer_norm(ff.softmax(x, scale=scale), x, eps=scale * 1e-5)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(5, 40, device=device, requires_grad=True)
    for scale in (0.5, 0.25):
        outputs = [f(x, scale) for f in (compiled, function)]
        assert torch.equal(*outputs)
        assert torch.equal(*(torch.autograd.grad(out, x, x.detach())[0] for out in outputs))
