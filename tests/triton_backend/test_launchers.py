"""Routes and limits that only the Triton backend has. They run on a GPU, or else interpreted."""

import sys

import pytest
import torch

import eager
import fusedformer as ff
from conformance import conform

pytest.importorskip("triton")
from fusedformer.triton import attention as attention_launchers
from fusedformer.triton import tiles

pytestmark = pytest.mark.parametrize("device", ["triton-interpreted", "triton-gpu"], indirect=True)


def spy(monkeypatch, module):
    """Lists the (kernel's name, programs) of each launch from `module`."""
    launches, launch = [], module.launch
    monkeypatch.setattr(
        module,
        "launch",
        lambda kernel, programs, *args, **options: (
            launches.append((kernel.__name__, programs)),
            launch(kernel, programs, *args, **options),
        ),
    )
    return launches


@pytest.mark.parametrize("entry", [None, [32, 32, 4, 2, 32]], ids=["cublas", "triton"])
def test_the_table_routes_the_products(randn, dtype, entry, monkeypatch):
    for section in tiles.TABLE.values():
        for kernel in ("linear", "gated", "hidden_backward"):
            monkeypatch.setitem(section, tiles.entry_name(kernel, dtype), entry)
    launches = spy(monkeypatch, sys.modules["fusedformer.triton.linear"])

    def through(ops):
        def block(x, w1, b1, w2, up):
            hidden = ops.feed_forward(x, w1, b1, w2, None, up=up, dropout_p=0.1)
            return ops.linear(hidden, w1, b1, "tanh")

        return block

    conform(
        through(ff),
        through(eager),
        randn(300, 40),
        randn(70, 40, scale=0.2),
        randn(70),
        randn(40, 70, scale=0.1),
        randn(70, 40, scale=0.2),
    )
    assert {name for name, _ in launches} == ({"_linear", "_hidden_backward"} if entry else set())


@pytest.mark.parametrize("name", ["sm_80", "sm_89", "sm_100"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_other_cards_tile_shapes(device, name, is_causal, monkeypatch):
    monkeypatch.setitem(tiles.TABLE, "sm_90", tiles.TABLE[name])
    q, k, v = torch.randn(3, 1, 1, 170, 16, device=device, dtype=torch.float16)
    mask = (
        None
        if is_causal
        else torch.randn(170, 170)
        .to(q)
        .masked_fill(torch.ones(170, 170, device=device).tril(-70) > 0, -torch.inf)
    )
    conform(
        lambda *x: ff.attention(*x, is_causal=is_causal),
        lambda *x: eager.attention(*x, is_causal=is_causal),
        q,
        k,
        v,
        mask,
    )


@pytest.mark.parametrize("masked", [False, True])
def test_decoding_shares_out_the_keys(randn, masked, monkeypatch):
    launches = spy(monkeypatch, attention_launchers)
    mask = randn(1, 1, 1, 700)
    mask[..., :300] = -torch.inf
    conform(
        ff.attention,
        eager.attention,
        randn(1, 2, 1, 32),
        randn(1, 2, 700, 32),
        randn(1, 2, 700, 32),
        mask if masked else None,
        0.1,
    )
    (first, programs), (second, heads) = launches[:2]
    assert (first, second, heads) == ("forward_kernel", "combine_kernel", 2)
    assert programs >= 8


@pytest.mark.parametrize("kind", ["causal", "padding", "matrix"])
def test_hidden_tiles_are_never_read(device, kind):
    q, k, v = torch.randn(3, 1, 1, 384, 16, device=device, dtype=torch.float16)
    keep = (torch.arange(384, device=device) < 128).repeat(128 if kind == "matrix" else 1, 1)
    options = {"is_causal": True} if kind == "causal" else {"attn_mask": keep}
    expected = ff.attention(q[:, :, :128], k, v, **options)
    v[:, :, 128:] = torch.nan
    assert torch.equal(ff.attention(q[:, :, :128], k, v, **options), expected)


def test_heads_above_256_are_refused_when_forced(device):
    q = torch.randn(1, 1, 2, 257, device=device)
    with pytest.raises(RuntimeError, match="cannot serve head sizes above 256"):
        ff.attention(q, q, q)
