"""The sweep's subjects: every op, module and family, at sizes that nothing was tuned for."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import fusedformer as ff


@dataclass
class Subject:
    name: str
    size: str
    ours: Callable[..., Tensor]
    torchs: Callable[..., Tensor]
    inputs: list[Tensor]
    modules: list[nn.Module] = field(default_factory=list)  # ours and torch's, if they have weights


def _random(dtype: torch.dtype, *shape: int, strided: bool = False) -> Tensor:
    x = torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) == 2 else 1)
    return (x.mT.contiguous().mT if strided else x).to(dtype)


def _label(kind: str, *sizes: int) -> str:
    return f"{kind} {'×'.join(map(str, sizes))}"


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
        x, y = (_random(dtype, *shape, strided=kind == "strided") for _ in range(2))
        gain, size, keep = (
            _random(dtype, shape[1]),
            _label(kind, *shape),
            torch.rand(shape[1]) > 0.2,
        )
        yield Subject("softmax", size, ff.softmax, partial(torch.softmax, dim=-1), [x])
        yield Subject(
            "masked softmax",
            size,
            partial(ff.softmax, mask=keep, scale=0.3),
            lambda x, keep=keep: torch.where(keep, x * 0.3, -torch.inf).softmax(-1),
            [x],
        )
        yield Subject(
            "add_layer_norm",
            size,
            ff.add_layer_norm,
            lambda x, y, *w: F.layer_norm(x + y, w[0].shape, *w),
            [x, y, gain, gain.clone()],
        )
        yield Subject(
            "add_rms_norm",
            size,
            ff.add_rms_norm,
            lambda x, y, w: F.rms_norm(x + y, w.shape, w, 1e-6),
            [x, y, gain],
        )
    for kind, (samples, heads, queries, keys, width) in _HEADS.items():
        inputs = [
            _random(dtype, samples, heads, n, width, strided=kind == "strided")
            for n in (queries, keys, keys)
        ]
        size = _label(kind, samples, heads, queries, keys, width)
        yield Subject("attention", size, ff.attention, F.scaled_dot_product_attention, inputs)
    for kind, lengths in {
        "tiny": [2, 5],
        "odd": [7, 150, 33, 1, 90],
        "many": [3, 4, 2] * 200,
    }.items():
        yield _packed(dtype, kind, lengths)
    for kind, (tokens, inputs, outputs) in _PRODUCTS.items():
        x, w1, w2 = (
            _random(dtype, *shape, strided=kind == "strided")
            for shape in ((tokens, inputs), (outputs, inputs), (inputs, outputs))
        )
        b1, b2, size = (
            _random(dtype, outputs),
            _random(dtype, inputs),
            _label(kind, tokens, inputs, outputs),
        )
        yield Subject("linear", size, ff.linear, F.linear, [x, w1, b1])
        yield Subject(
            "feed_forward",
            size,
            ff.feed_forward,
            lambda x, w1, b1, *last: F.linear(F.gelu(F.linear(x, w1, b1)), *last),
            [x, w1, b1, w2, b2],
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

    return Subject(
        "varlen_attention",
        _label(kind, len(lengths), longest),
        lambda *packed: ff.varlen_attention(*packed, offsets, offsets, longest, longest),
        padded,
        [_random(dtype, sum(lengths), 3, 24) for _ in range(3)],
    )


def _pair(
    name: str, size: str, stock: nn.Module, call: Callable[..., Tensor], inputs: list[Tensor]
) -> Subject:
    fused = ff.fuse(copy.deepcopy(stock))
    return Subject(name, size, partial(call, fused), partial(call, stock), inputs, [fused, stock])


def modules(dtype: torch.dtype) -> Iterator[Subject]:
    for kind, (samples, tokens, width) in {
        "tiny": (1, 3, 12),
        "odd": (3, 45, 156),
        "long": (1, 700, 48),
    }.items():
        size, x = _label(kind, samples, tokens, width), [_random(dtype, samples, tokens, width)]
        options = {"batch_first": True, "dtype": dtype}
        layer = width, 3, 3 * width
        norms = [cls(width, dtype=dtype) for cls in (ff.nn.LayerNorm, nn.LayerNorm)]
        yield Subject("nn.LayerNorm", size, *norms, x, norms)
        attention = nn.MultiheadAttention(width, 3, **options)
        yield _pair(
            "nn.MultiheadAttention",
            size,
            attention,
            lambda m, x: m(x, x, x, need_weights=False)[0],
            x,
        )
        yield _pair(
            "nn.MultiheadAttention, weights", size, attention, lambda m, x: m(x, x, x)[0], x
        )
        yield _pair(
            "nn.TransformerEncoderLayer",
            size,
            nn.TransformerEncoderLayer(*layer, **options),
            lambda m, x: m(x),
            x,
        )
        yield _pair(
            "nn.TransformerDecoderLayer",
            size,
            nn.TransformerDecoderLayer(*layer, **options),
            lambda m, x: m(x, x),
            x,
        )


_BERT = {
    "hidden_size": 120,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 400,
}
_BART = {"d_model": 120} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 3), ("ffn_dim", 400))
}
_TOKENS = {
    "vocab_size": 500,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "electra": _BERT,
    "mpnet": _BERT,
    "distilbert": {"dim": 120, "n_layers": 2, "n_heads": 3, "hidden_dim": 400},
    "vit": _BERT | {"image_size": 80},
    "gpt2": _BERT,
    "bart": _BART,
    "t5": {"d_model": 120, "d_kv": 40, "d_ff": 400, "num_layers": 2, "num_heads": 3},
    "whisper": _BART | {"max_source_positions": 50},
}


def families(dtype: torch.dtype) -> Iterator[Subject]:
    """Small ones, where the fixed costs weigh most. benchmarks/families.py has the real sizes."""
    for name, options in _FAMILIES.items():
        config = transformers.AutoConfig.for_model(name, **options | _TOKENS)
        stock = transformers.AutoModel.from_config(config, dtype=dtype)
        for kind, (samples, tokens) in {"tiny": (1, 3), "odd": (5, 37)}.items():
            ids = torch.randint(3, 500, (samples, tokens))
            mask = (torch.arange(tokens) < torch.linspace(tokens, 2, samples)[:, None]).long()
            inputs = {
                "input_ids": {"input_ids": ids, "attention_mask": mask},
                "pixel_values": {"pixel_values": _random(dtype, samples, 3, 80, 80)},
                "input_features": {"input_features": _random(dtype, samples, 80, 100)},
            }[stock.main_input_name]
            if config.is_encoder_decoder:
                inputs["decoder_input_ids"] = ids
            yield _pair(
                name,
                _label(kind, samples, tokens),
                stock,
                lambda m, inputs=inputs: m(**inputs)[0],
                [],
            )
