import re

import pytest
import torch
from torch import randn

import fusedformer as ff
from calls import CALLS, call, inputs

x, w, q = randn(3, 8), randn(4, 8), randn(2, 4, 5, 8)
packed, offsets = randn(6, 2, 8), torch.tensor([0, 6])


def varlen(k=packed, cu_seq=offsets, longest=6, **options):
    return ff.varlen_attention(packed, k, k, offsets, cu_seq, 6, longest, **options)


INVALID = [
    (lambda: ff.softmax([1.0]), "scores must", "[1.0]"),
    (lambda: ff.softmax(x.long()), "scores must", "torch.int64"),
    (lambda: ff.softmax(x[0], is_causal=True), "scores must", "(8,)"),
    (lambda: ff.softmax(x, mask=randn(2, 8)), "mask must broadcast", "(2, 8)"),
    (lambda: ff.softmax(x, mask=randn(2, 3, 8)), "mask must broadcast", "(2, 3, 8)"),
    (lambda: ff.softmax(x, mask=x.long()), "mask must", "torch.int64"),
    (lambda: ff.softmax(x, dropout_p=1.5), "dropout_p must", "1.5"),
    (lambda: ff.softmax(x, dropout_p=float("nan")), "dropout_p must", "nan"),
    (lambda: ff.attention(q, q[..., :7], q), "key must", "(2, 4, 5, 7)"),
    (lambda: ff.attention(q, q.half(), q), "key must", "torch.float16"),
    (lambda: ff.attention(q, q, q[:, :, :4]), "value must", "(2, 4, 4, 8)"),
    (lambda: ff.attention(q, q[:, :2], q[:, :2]), "key must broadcast", "(2, 2, 5, 8)"),
    (lambda: ff.attention(q, q[:, :3], q[:, :3], enable_gqa=True), "key must", "(2, 3, 5, 8)"),
    (lambda: ff.attention(q, q, q, randn(5, 6)), "attn_mask must", "(5, 6)"),
    (
        lambda: ff.attention(q, q, q, randn(5, 5), is_causal=True),
        "attn_mask must be None",
        "(5, 5)",
    ),
    (lambda: varlen(k=randn(6, 4, 8)), "key must", "(6, 4, 8)"),
    (lambda: varlen(cu_seq=offsets.float()), "cu_seq_k must", "torch.float32"),
    (lambda: varlen(cu_seq=torch.tensor([0, 3, 6])), "cu_seq_k must", "(3,)"),
    (lambda: varlen(longest=-1), "max_k must", "-1"),
    (lambda: varlen(relative_bias=randn(2, 12)), "relative_bias must", "(2, 12)"),
    (lambda: ff.add_layer_norm(x, w), "residual must", "(4, 8)"),
    (lambda: ff.add_layer_norm(x, x, randn(7)), "weight must", "(7,)"),
    (lambda: ff.add_layer_norm(x, x, None, randn(8).double()), "bias must", "torch.float64"),
    (lambda: ff.add_rms_norm(x, None, eps="small"), "eps must", "small"),
    (lambda: ff.linear(x, w.T), "weight must", "(8, 4)"),
    (lambda: ff.linear(x, w.half()), "weight must", "torch.float16"),
    (lambda: ff.linear(x, w, randn(8)), "bias must", "(8,)"),
    (lambda: ff.linear(x, w, activation="swish"), "activation must", "'swish'"),
    (lambda: ff.linear(x, w.to("meta")), "one device", "weight on meta"),
    (lambda: ff.feed_forward(x, w, None, w, None), "w2 must", "(4, 8)"),
    (lambda: ff.feed_forward(x, w, None, w.T, None, up=x), "up must", "(3, 8)"),
]


@pytest.mark.parametrize(("function", "cause", "value"), INVALID)
@pytest.mark.parametrize("error", [ValueError, RuntimeError])
def test_errors_name_the_argument_and_its_value(function, cause, value, error):
    with pytest.raises(error, match=f"{cause}.*{re.escape(value)}"):
        function()


@pytest.mark.parametrize("name", CALLS)
def test_a_forced_backend_raises_rather_than_fall_back(name):
    with ff.backend("cpu"), pytest.raises(RuntimeError, match=r"cannot serve torch\.float64"):
        call(name, ff)(*inputs(name, dtype=torch.float64))
    tensors = inputs(name, requires_grad=True)
    with ff.backend("cpu"), pytest.raises(RuntimeError, match="cannot serve second-order"):
        torch.autograd.grad(call(name, ff)(*tensors).sum(), tensors, create_graph=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda ops: ops.linear_cpu(x, w, None, torch.empty(3, 5), None, 0),
        lambda ops: ops.linear_cpu(x, w, None, torch.empty(1).expand(3, 4), None, 0),
        lambda ops: ops.linear_cpu(x, w, None, torch.empty(3, 4), None, 99),
        lambda ops: ops.matmul_cpu(x, w, torch.empty(3, 8)),
        lambda ops: ops.softmax_forward_cpu(
            x, None, None, torch.empty(1, 8), None, 1.0, False, 0.0
        ),
        lambda ops: ops.softmax_forward_cpu(
            x, None, None, torch.empty(3, 8), None, 1.0, False, 0.5
        ),
        lambda ops: ops.add_norm_forward_cpu(
            x.double(), None, None, None, None, x, None, 0.0, True, 0.0
        ),
    ],
)
def test_private_ops_refuse_what_would_touch_other_memory(function):
    with pytest.raises(RuntimeError, match=r"^refused: (out|activation|b|seed|x) "):
        function(torch.ops.fusedformer)
