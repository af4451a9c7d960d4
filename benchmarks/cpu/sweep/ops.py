"""Every op, at sizes that nothing was tuned for."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from benchmarks.cpu.sweep.subject import Subject, against_torch, label, random

_ROWS = {
    "tiny": (3, 10),
    "odd": (301, 333),
    "wide": (5, 100_003),
    "long": (60_001, 12),
    "strided": (500, 600),
}
# samples, heads, queries, keys, width
_HEADS = {
    "tiny": (1, 2, 3, 3, 8),
    "odd": (3, 5, 77, 91, 40),
    "wide": (1, 2, 70, 70, 300),
    "long": (1, 1, 1500, 1500, 24),
    "many": (700, 3, 5, 5, 16),
    "one query": (3, 7, 1, 900, 48),
    "strided": (2, 4, 100, 100, 32),
}
# tokens, inputs, outputs
_PRODUCTS = {
    "tiny": (3, 10, 14),
    "odd": (77, 333, 517),
    "wide": (3, 10_001, 300),
    "long": (20_001, 12, 20),
    "one row": (1, 700, 2900),
    "strided": (100, 300, 400),
}


def ops(dtype: torch.dtype) -> Iterator[Subject]:
    for kind, shape in _ROWS.items():
        x, y = (random(dtype, *shape, strided=kind == "strided") for _ in range(2))
        gain, size, keep = (
            random(dtype, shape[1]),
            label(kind, *shape),
            torch.rand(shape[1]) > 0.2,
        )
        yield against_torch("softmax", size, ff.softmax, partial(torch.softmax, dim=-1), [x])
        yield against_torch(
            "masked softmax",
            size,
            partial(ff.softmax, mask=keep, scale=0.3),
            lambda x, keep=keep: torch.where(keep, x * 0.3, -torch.inf).softmax(-1),
            [x],
        )
        yield against_torch(
            "add_layer_norm",
            size,
            ff.add_layer_norm,
            lambda x, y, *w: F.layer_norm(x + y, w[0].shape, *w),
            [x, y, gain, gain.clone()],
        )
        yield against_torch(
            "add_rms_norm",
            size,
            ff.add_rms_norm,
            lambda x, y, w: F.rms_norm(x + y, w.shape, w, 1e-6),
            [x, y, gain],
        )
    for kind, (samples, heads, queries, keys, width) in _HEADS.items():
        inputs = [
            random(dtype, samples, heads, n, width, strided=kind == "strided")
            for n in (queries, keys, keys)
        ]
        size = label(kind, samples, heads, queries, keys, width)
        yield against_torch("attention", size, ff.attention, F.scaled_dot_product_attention, inputs)
        if kind in ("odd", "long", "one query"):
            distance = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
            yield against_torch(
                "attention in a window",
                size,
                partial(ff.attention, window_size=(21, 21)),
                partial(F.scaled_dot_product_attention, attn_mask=distance.abs() <= 21),
                inputs,
            )
    for kind, lengths in {
        "tiny": [2, 5],
        "odd": [7, 150, 33, 1, 90],
        "many": [3, 4, 2] * 200,
    }.items():
        yield _packed(dtype, kind, lengths)
    for kind, (tokens, inputs, outputs) in _PRODUCTS.items():
        x, w1, w2 = (
            random(dtype, *shape, strided=kind == "strided")
            for shape in ((tokens, inputs), (outputs, inputs), (inputs, outputs))
        )
        b1, b2, size = (
            random(dtype, outputs),
            random(dtype, inputs),
            label(kind, tokens, inputs, outputs),
        )
        yield against_torch("linear", size, ff.linear, F.linear, [x, w1, b1])
        yield against_torch(
            "feed_forward",
            size,
            ff.feed_forward,
            lambda x, w1, b1, *last: F.linear(F.gelu(F.linear(x, w1, b1)), *last),
            [x, w1, b1, w2, b2],
        )
        target = torch.randint(outputs, (tokens,))
        yield against_torch(
            "linear_cross_entropy",
            size,
            partial(ff.linear_cross_entropy, target=target),
            lambda x, w, target=target: F.cross_entropy(F.linear(x, w), target),
            [x, w1],
        )


def _packed(dtype: torch.dtype, kind: str, lengths: list[int]) -> Subject:
    offsets, longest = torch.tensor([0, *accumulate(lengths)]), max(lengths)
    real = torch.arange(longest) < torch.tensor(lengths)[:, None]
    places = real.nonzero(as_tuple=True)

    def padded(*packed: Tensor) -> Tensor:
        q, k, v = (
            x.new_zeros(*real.shape, 3, 24).index_put(places, x).transpose(1, 2) for x in packed
        )
        return F.scaled_dot_product_attention(q, k, v, real[:, None, None]).transpose(1, 2)[places]

    return against_torch(
        "varlen_attention",
        label(kind, len(lengths), longest),
        lambda *packed: ff.varlen_attention(*packed, offsets, offsets, longest, longest),
        padded,
        [random(dtype, sum(lengths), 3, 24) for _ in range(3)],
    )
