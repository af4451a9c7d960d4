"""What the ops table times: each op at sizes that reach every kind in the backend table."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.cli.batches import sample_lengths
from fusedformer.ops.qkv import qkv
from fusedformer.ops.rotary import rotary
from fusedformer.reference.rotary import rotate

HALF, FLOAT32 = torch.bfloat16, torch.float32


class Problem(NamedTuple):
    """Both functions take the inputs, in any floating dtype."""

    fused: Callable[..., Any]
    eager: Callable[..., Any]
    inputs: list[Tensor]
    bytes_moved: int = 0  # the fewest possible, in the forward pass
    operations: int = 0  # likewise


class Workload(NamedTuple):
    name: str
    op: str
    make: Callable[[], Problem]
    training: bool
    is_causal: bool
    # Whether to time the peers that must be compiled, which takes seconds each.
    is_headline: bool


class Problems:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype)

    def softmax(self, rows: int, width: int) -> Problem:
        x = self.random(rows, width)
        return Problem(
            partial(ff.softmax, scale=0.5), lambda x: (x * 0.5).softmax(-1), [x], 2 * x.nbytes
        )

    def add_layer_norm(self, rows: int, width: int) -> Problem:
        inputs = [self.random(*shape) for shape in [(rows, width)] * 2 + [(width,)] * 2]
        return Problem(
            ff.add_layer_norm,
            lambda x, residual, weight, bias: F.layer_norm(x + residual, (width,), weight, bias),
            inputs,
            3 * inputs[0].nbytes,
        )

    def add_rms_norm(self, rows: int, width: int) -> Problem:
        inputs = [self.random(rows, width), self.random(rows, width), self.random(width)]
        return Problem(
            ff.add_rms_norm,
            lambda x, residual, weight: F.rms_norm(x + residual, (width,), weight, 1e-6),
            inputs,
            3 * inputs[0].nbytes,
        )

    def rotary(self, rows: int, width: int) -> Problem:
        """With a norm of each head, as in Qwen3."""
        size = min(width, 64)
        angles = self.random(1, rows, size)

        def eager(x: Tensor, weight: Tensor) -> Tensor:
            heads = F.rms_norm(x.unflatten(-1, (-1, size)), (size,), weight, 1e-6)
            return rotate(heads, angles, angles).flatten(-2)

        inputs = [self.random(1, rows, width), self.random(size)]
        return Problem(
            lambda x, weight: rotary(x, angles, angles, weight), eager, inputs, 2 * inputs[0].nbytes
        )

    def linear_cross_entropy(self, rows: int, width: int, classes: int) -> Problem:
        inputs = [self.random(rows, width), self.random(classes, width, scale=width**-0.5)]
        target = torch.randint(classes, (rows,), device=self.device)
        return Problem(
            partial(ff.linear_cross_entropy, target=target),
            lambda x, weight: F.cross_entropy(F.linear(x, weight), target),
            inputs,
            sum(x.nbytes for x in inputs),
            2 * rows * width * classes,
        )

    def attention(
        self, samples: int, heads: int, length: int, width: int, variant: str = ""
    ) -> Problem:
        queries, is_causal = 1 if variant == "decoding" else length, variant == "causal"
        inputs = [self.random(samples, heads, n, width) for n in (queries, length, length)]
        if variant == "bias":
            inputs.append(self.random(1, heads, length, length))
        return Problem(
            partial(ff.attention, is_causal=is_causal),
            partial(F.scaled_dot_product_attention, is_causal=is_causal),
            inputs,
            2 * (inputs[0].nbytes + inputs[1].nbytes),
            (2 if is_causal else 4) * inputs[0].numel() * length,
        )

    def varlen_attention(self, samples: int, heads: int, width: int, variant: str) -> Problem:
        lengths = sample_lengths(variant, samples, seed=0)
        longest, ends = max(lengths), torch.tensor(lengths, device=self.device)
        offsets = F.pad(ends.cumsum(0), (1, 0)).int()
        real = torch.arange(longest, device=self.device) < ends[:, None]
        places = real.flatten().nonzero()[:, 0]

        def pad(x: Tensor) -> Tensor:
            padded = x.new_zeros(real.numel(), heads, width).index_copy(0, places, x)
            return padded.unflatten(0, real.shape).transpose(1, 2)

        def eager(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out = F.scaled_dot_product_attention(pad(q), pad(k), pad(v), real[:, None, None])
            return out.transpose(1, 2).flatten(0, 1).index_select(0, places)

        inputs = [self.random(sum(lengths), heads, width) for _ in range(3)]
        return Problem(
            lambda q, k, v: ff.varlen_attention(q, k, v, offsets, offsets, longest, longest),
            eager,
            inputs,
            4 * inputs[0].nbytes,
            4 * heads * width * sum(n * n for n in lengths),
        )

    def linear(self, rows: int, width: int, variant: str = "") -> Problem:
        """Attention's output projection, or with "gelu" a feed-forward's first half."""
        outputs = 4 * width if variant else width
        return self._products(
            partial(ff.linear, activation=variant or None),
            (lambda *args: F.gelu(F.linear(*args))) if variant else F.linear,
            rows,
            (outputs, width),
        )

    def qkv(self, rows: int, width: int) -> Problem:
        def eager(x: Tensor, *parameters: Tensor) -> list[Tensor]:
            return [F.linear(x, *parameters[index : index + 2]) for index in (0, 2, 4)]

        return self._products(qkv, eager, rows, *[(width, width)] * 3)

    def feed_forward(self, rows: int, width: int) -> Problem:
        return self._products(
            ff.feed_forward,
            lambda x, w1, b1, w2, b2: F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2),
            rows,
            (4 * width, width),
            (width, 4 * width),
        )

    def _products(self, fused: Any, eager: Any, rows: int, *weights: tuple[int, int]) -> Problem:
        inputs = [self.random(rows, weights[0][1])]
        for outputs, width in weights:
            inputs += self.random(outputs, width, scale=width**-0.5), self.random(outputs)
        operations = sum(2 * rows * outputs * width for outputs, width in weights)
        return Problem(fused, eager, inputs, sum(x.nbytes for x in inputs), operations)


class _Size(NamedTuple):
    shape: tuple[int, ...]
    variant: str = ""
    dtype: torch.dtype = HALF
    passes: tuple[bool, ...] = (False, True)  # whether with gradients


_INFERENCE, _TRAINING = (False,), (True,)
# In each list the first is the headline.
_ROWS = [
    _Size((32768, 768)),
    _Size((128, 768)),
    _Size((8192, 4096), passes=_INFERENCE),
    _Size((32768, 768), dtype=FLOAT32),
]


def _product_sizes(variant: str = "") -> list[_Size]:
    """Up to 256 rows are "small"."""
    return [
        _Size((16384, 768), variant),
        *(_Size((rows, 768), variant, passes=_INFERENCE) for rows in (16, 256, 320, 2048)),
        _Size((128, 768), variant, passes=_TRAINING),
        _Size((4096, 768), variant, FLOAT32),
    ]


_SIZES = {
    "attention": [
        _Size((32, 12, 512, 64)),
        _Size((1, 12, 128, 64)),
        _Size((4, 16, 4096, 128), "causal"),
        _Size((4, 16, 8192, 128), "decoding", passes=_INFERENCE),
        _Size((32, 12, 512, 64), "bias", passes=_TRAINING),
        _Size((32, 12, 512, 26)),  # TinyBERT's heads, too ragged for SDPA's fast kernels
        _Size((32, 12, 512, 64), dtype=FLOAT32),
    ],
    "varlen_attention": [
        _Size((128, 12, 64), "passages"),
        _Size((512, 12, 64), "pairs"),
        _Size((8, 12, 64), "sentences"),
        _Size((64, 12, 64), "passages", FLOAT32),
    ],
    "feed_forward": [*_product_sizes(), _Size((16384, 2048), passes=_INFERENCE)],
    "add_layer_norm": _ROWS,
    "qkv": _product_sizes(),
    "linear": [
        *_product_sizes("gelu"),
        *(_Size((rows, 768), passes=_INFERENCE) for rows in (16, 16384)),
    ],
    "softmax": [*_ROWS, _Size((2048, 32768), passes=_INFERENCE)],
    "add_rms_norm": _ROWS,
    "rotary": [_ROWS[0], _ROWS[1], _ROWS[3]],
    "linear_cross_entropy": [
        _Size((8192, 768, 50304), passes=_TRAINING),
        _Size((64, 768, 30522), passes=_TRAINING),
        _Size((2048, 768, 30522), dtype=FLOAT32, passes=_TRAINING),
    ],
}
_TINY_SIZES = {
    "attention": [
        _Size((1, 2, 9, 16), "causal", passes=_INFERENCE),
        _Size((1, 2, 9, 16), "bias", passes=_TRAINING),
    ],
    "varlen_attention": [_Size((2, 1, 16), "sentences", passes=_INFERENCE)],
    "feed_forward": [_Size((4, 16), passes=_TRAINING), _Size((260, 16), passes=_INFERENCE)],
    "add_layer_norm": [_Size((4, 32))],
    "qkv": [_Size((4, 16), passes=_TRAINING)],
    "linear": [_Size((260, 16), "gelu", FLOAT32, _INFERENCE)],
    "softmax": [_Size((4, 32), passes=_INFERENCE)],
    "add_rms_norm": [_Size((4, 32), passes=_INFERENCE)],
    "rotary": [_Size((4, 32), passes=_INFERENCE)],
    "linear_cross_entropy": [_Size((4, 16, 24), passes=_TRAINING)],
}


def workloads(device: str, tiny: bool) -> Iterator[Workload]:
    for op, sizes in (_TINY_SIZES if tiny else _SIZES).items():
        for size in sizes:
            variant = [size.variant] if size.variant else []
            make = partial(getattr(Problems(device, size.dtype), op), *size.shape, *variant)
            for training in size.passes:
                words = [
                    f"{op} {'×'.join(map(str, size.shape))}",
                    *variant,
                    *["float32"] * (size.dtype is FLOAT32),
                    *["training"] * training,
                ]
                is_causal, is_headline = size.variant == "causal", size is sizes[0]
                yield Workload(", ".join(words), op, make, training, is_causal, is_headline)
