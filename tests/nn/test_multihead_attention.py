import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedformer as ff
from drop_ins import as_float, check, padding, pair

pytestmark = [
    pytest.mark.usefixtures("no_reference"),
    pytest.mark.filterwarnings("ignore:Support for mismatched"),
]


@settings(max_examples=150)
@given(data=st.data())
def test_any_constructor_and_forward_argument(data):
    draw, flag = data.draw, lambda: data.draw(st.booleans())
    torch.manual_seed(draw(st.integers(0, 99)))
    inputs = draw(st.sampled_from(["self", "memory", "separate", "other widths"]))
    kdim, vdim = (10, 14) if inputs == "other widths" else (24, 24)
    batch_first, batched = flag(), flag()
    modules = pair(
        "MultiheadAttention",
        24,
        3,
        bias=flag(),
        add_bias_kv=flag(),
        add_zero_attn=flag(),
        kdim=kdim,
        vdim=vdim,
        batch_first=batch_first,
    )
    samples, queries, keys = 2 if batched else 1, 5, 5 if inputs == "self" else 43

    def tokens(length, width):
        x = torch.randn(samples, length, width)
        return x[0] if not batched else x if batch_first else x.transpose(0, 1)

    query = tokens(queries, 24)
    key = query if inputs == "self" else tokens(keys, kdim)
    value = key if inputs in ("self", "memory") else tokens(keys, vdim)
    causal = torch.ones(queries, keys, dtype=torch.bool).triu(1)
    per_head = torch.randn(samples * 3, queries, keys)
    mask = draw(
        st.sampled_from([None, causal, as_float(causal), per_head, (per_head > 0) & causal])
    )
    pads = padding([keys - 2, keys][:samples], keys).squeeze(0)
    check(
        *modules,
        query,
        key,
        value,
        attn_mask=mask,
        key_padding_mask=draw(
            st.sampled_from([None, pads, as_float(pads) + torch.randn(pads.shape)])
        ),
        is_causal=mask is not None and mask.dim() == 2 and flag(),
        need_weights=flag(),
        average_attn_weights=flag(),
    )


@pytest.mark.parametrize("need_weights", [False, True])
def test_every_key_masked_gives_the_output_bias(need_weights):
    module, _ = pair("MultiheadAttention", 16, 2, batch_first=True)
    x = torch.randn(2, 4, 16, requires_grad=True)
    out, weights = module(x, x, x, key_padding_mask=padding([4, 0]), need_weights=need_weights)
    out.sum().backward()
    assert torch.equal(out[1], module.out_proj.bias.expand(4, 16))
    assert weights is None or not weights[1].any()
    assert all(t.grad.isfinite().all() for t in (x, *module.parameters()))


def test_dropout_applies_only_in_training_and_shows_in_the_weights():
    module, x = ff.nn.MultiheadAttention(16, 2, dropout=0.5), torch.randn(40, 2, 16)
    out, weights = module(x, x, x, average_attn_weights=False)
    assert 0.45 < (weights == 0).float().mean() < 0.55
    torch.manual_seed(1)
    out = module(x, x, x)[0]
    torch.manual_seed(1)
    torch.testing.assert_close(module(x, x, x, need_weights=False)[0], out)
    assert module.eval()(x, x, x)[1].all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attn_mask": torch.zeros(4, 5)}, "attn_mask must have the shape"),
        ({"attn_mask": torch.zeros(4, 4, dtype=torch.long)}, "attn_mask must be bool or floating"),
        ({"key_padding_mask": torch.zeros(4, 2)}, "key_padding_mask must have the shape"),
        ({"is_causal": True}, "attn_mask, which is missing"),
        ({"key": torch.zeros(4, 3, 16)}, "key must have the batch size"),
        ({"value": torch.zeros(5, 2, 16)}, "value must"),
        ({"query": torch.zeros(4, 2, 8)}, "query must"),
    ],
)
def test_errors(options, cause):
    x = torch.randn(4, 2, 16)
    with pytest.raises(RuntimeError, match=cause):
        ff.nn.MultiheadAttention(16, 2)(**{"query": x, "key": x, "value": x, **options})
