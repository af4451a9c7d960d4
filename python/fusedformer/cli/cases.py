"""What `bench` times: each op and a whole model, beside the same work in eager PyTorch."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.cli.batches import inference_workloads, sample_lengths, token_batch


@dataclass
class Case:
    name: str
    size: str
    eager: Callable[[], Tensor]
    fused: Callable[[], Tensor]
    # The same call, for any version of the model.
    run: Callable[[Any], Tensor] | None = None


def op_cases(dtype: torch.dtype) -> Iterator[Case]:
    random = partial(torch.randn, dtype=dtype)
    for samples, heads, tokens in ((1, 2, 8), (8, 12, 128), (4, 12, 512)):
        yield from _attention_cases(random, samples, heads, tokens)
    for tokens, width in ((4, 64), (16, 768), (1024, 768)):
        yield from _product_cases(random, tokens, width)
    for tokens, width in ((4, 64), (1024, 768), (16384, 768)):
        yield from _norm_cases(random, tokens, width)
    yield _packed_case(random, sample_lengths("passages", 8, seed=0))


def _attention_cases(random: Any, samples: int, heads: int, tokens: int) -> Iterator[Case]:
    size = f"{samples} × {heads} × {tokens}"
    keep = (torch.arange(tokens) < torch.linspace(tokens, tokens * 0.75, samples)[:, None])[
        :, None, None
    ]
    scores = random(samples, heads, tokens, tokens)
    q, k, v = random(3, samples, heads, tokens, 64)

    def masked_softmax(scores: Tensor) -> Tensor:
        return (scores * 0.125).masked_fill(~keep, -torch.inf).softmax(-1)

    yield Case(
        "masked softmax",
        size,
        lambda: masked_softmax(scores),
        lambda: ff.softmax(scores, mask=keep, scale=0.125),
    )
    yield Case(
        "attention / formula",
        size,
        lambda: masked_softmax(q @ k.mT) @ v,
        lambda: ff.attention(q, k, v, keep),
    )
    variants: dict[str, Any] = {
        "": {},
        ", padded": {"attn_mask": keep},
        ", causal": {"is_causal": True},
    }
    for name, options in variants.items():
        yield Case(
            f"attention / SDPA{name}",
            size,
            partial(F.scaled_dot_product_attention, q, k, v, **options),
            partial(ff.attention, q, k, v, **options),
        )


def _packed_case(random: Any, lengths: list[int]) -> Case:
    real = token_batch(lengths)["attention_mask"].bool()
    padded = random(3, *real.shape, 12, 64)
    packed, offsets = padded[:, real], torch.tensor([0, *lengths]).cumsum(0)

    def eager() -> Tensor:
        q, k, v = padded.transpose(2, 3)
        return F.scaled_dot_product_attention(q, k, v, real[:, None, None]).transpose(1, 2)[real]

    def fused() -> Tensor:
        q, k, v = packed
        return ff.varlen_attention(q, k, v, offsets, offsets, max(lengths), max(lengths))

    return Case("packed attention / SDPA", f"{len(lengths)} passages", eager, fused)


def _product_cases(random: Any, tokens: int, width: int) -> Iterator[Case]:
    size, hidden = f"{tokens} × {width}", 4 * width
    x, b1, b2 = random(tokens, width), random(hidden), random(width)
    w1, w2 = random(hidden, width) / width**0.5, random(width, hidden) / hidden**0.5
    yield Case(
        "linear + GELU",
        size,
        lambda: F.gelu(F.linear(x, w1, b1)),
        lambda: ff.linear(x, w1, b1, "gelu"),
    )
    yield Case(
        "feed-forward",
        size,
        lambda: F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2),
        lambda: ff.feed_forward(x, w1, b1, w2, b2),
    )


def _norm_cases(random: Any, tokens: int, width: int) -> Iterator[Case]:
    size = f"{tokens} × {width}"
    x, residual, weight, bias = (
        random(tokens, width),
        random(tokens, width),
        random(width),
        random(width),
    )
    yield Case(
        "add + LayerNorm",
        size,
        lambda: F.layer_norm(x + residual, (width,), weight, bias),
        lambda: ff.add_layer_norm(x, residual, weight, bias),
    )
    yield Case(
        "add + RMSNorm",
        size,
        lambda: F.rms_norm(x + residual, (width,), weight, 1e-6),
        lambda: ff.add_rms_norm(x, residual, weight),
    )


def model_cases(dtype: torch.dtype) -> Iterator[Case]:
    """bert-base with random weights, which take as long as real ones and need no download."""
    from transformers import BertConfig, BertModel

    stock = BertModel(BertConfig()).to(dtype).eval()
    fused = ff.fuse(copy.deepcopy(stock), skip_padding=True)
    for name, lengths in inference_workloads(seed=0).items():
        batch = token_batch(lengths)
        yield Case(
            "bert-base",
            name,
            partial(_first_tokens, stock, batch),
            partial(_first_tokens, fused, batch),
        )


def _first_tokens(model: Any, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch).last_hidden_state[:, 0]
