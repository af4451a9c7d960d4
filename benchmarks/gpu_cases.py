"""The GPU script's cases for single ops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusedformer as ff
from fusedformer import backends
from fusedformer.cli.batches import sample_lengths, token_batch
from fusedformer.ops.qkv import qkv

SDPA_BACKENDS = {
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA math": SDPBackend.MATH,
}


OURS = "fused"
Contenders = dict[str, Callable[[], Any]]


@dataclass
class Case:
    name: str
    contenders: Contenders
    bytes_moved: int = 0  # the fewest possible
    operations: int = 0  # counted only in half precision, whose limit is measured
    # The entry of the table of default backends that this case speaks for.
    op: str | None = None
    kind: str | None = None


class OpCases:
    """With `compiled`, fewer sizes, and the peers that have to be compiled."""

    def __init__(self, device: str, tiny: bool, compiled: bool) -> None:
        self.device, self.tiny, self.compiled = device, tiny, compiled
        self.dtype = torch.bfloat16

    def __iter__(self) -> Iterator[Case]:
        rows = (32768, 768), (16, 768), (32768, 4096), (2048, 32768)
        heads = (32, 12, 512, 64), (1, 12, 128, 64), (4, 16, 4096, 128)
        for size in self.sizes((4, 32), *rows):
            yield from self.rowwise(*size)
        for size in self.sizes((1, 2, 9, 16), *heads):
            yield from self.attention(*size)
        for size in self.sizes((4, 16), (16384, 768), (128, 768), (16384, 2048)):
            yield from self.products(*size)
        if self.compiled:
            return
        yield self.decoding(*self.sizes((1, 2, 9, 16), (4, 16, 8192, 128))[0])
        yield self.ragged([5, 2] if self.tiny else sample_lengths("passages", 128, seed=0))
        self.dtype = torch.float32
        if not self.tiny:
            yield from self.rowwise(*rows[0])
            yield from self.attention(*heads[0])
            yield from self.products(4096, 768)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype)

    def sizes(self, tiny: Any, *real: Any) -> tuple[Any, ...]:
        return (tiny,) if self.tiny else real[: 2 if self.compiled else None]

    def counted(self, operations: int) -> int:
        return 0 if self.dtype == torch.float32 else operations

    def rowwise(self, rows: int, width: int) -> Iterator[Case]:
        x, residual, weight = self.random(rows, width), self.random(rows, width), self.random(width)
        softmax = self._against_eager(
            lambda: ff.softmax(x, scale=0.5), lambda: (x * 0.5).softmax(-1)
        )
        yield self._case(f"softmax {rows}×{width}", "softmax", x, softmax, bytes_moved=2 * x.nbytes)
        norm = self._against_eager(
            lambda: ff.add_layer_norm(x, residual, weight, weight),
            lambda: F.layer_norm(x + residual, (width,), weight, weight),
        )
        name, op = f"add + LayerNorm {rows}×{width}", "add_layer_norm"
        yield self._case(name, op, x, norm, bytes_moved=3 * x.nbytes)
        yield self._case(
            f"{name}, training",
            op,
            x,
            _training(norm, x, residual, weight),
            bytes_moved=7 * x.nbytes,
        )

    def attention(self, samples: int, heads: int, length: int, width: int) -> Iterator[Case]:
        q, k, v = (self.random(samples, heads, length, width) for _ in range(3))
        name, work = (
            f"attention {samples}×{heads}×{length}×{width}",
            self.counted(4 * q.numel() * length),
        )
        case = partial(self._case, op="attention", first=q)
        yield case(name, contenders=self._against_attention(q, k, v), operations=work)
        causal = self._against_attention(q, k, v, is_causal=True)
        yield case(f"{name}, causal", contenders=causal, operations=work // 2)
        training = _training(self._against_attention(q, k, v), q, k, v)
        yield case(f"{name}, training", contenders=training, operations=work * 7 // 2)
        if not self.compiled:
            bias = self.random(1, heads, length, length)
            yield case(
                f"{name}, training a bias",
                contenders=_training(_against_sdpa(q, k, v, bias), q, k, v, bias),
            )

    def decoding(self, samples: int, heads: int, length: int, width: int) -> Case:
        q, k, v = (self.random(samples, heads, n, width) for n in (1, length, length))
        name = f"decoding {samples}×{heads}×{length}×{width}"
        return self._case(name, "attention", q, _against_sdpa(q, k, v), bytes_moved=2 * k.nbytes)

    def ragged(self, lengths: list[int]) -> Case:
        real = token_batch(lengths)["attention_mask"].bool().to(self.device)
        padded = self.random(3, *real.shape, 2 if self.tiny else 12, 64)
        packed, offsets = padded[:, real], torch.tensor([0, *lengths], device=self.device).cumsum(0)
        contenders = _against_sdpa(*padded.transpose(2, 3), real[:, None, None])
        contenders[OURS] = partial(
            ff.varlen_attention, *packed, offsets, offsets, max(lengths), max(lengths)
        )
        return self._case(
            f"attention on {len(lengths)} ragged passages", "attention", packed[0], contenders
        )

    def products(self, rows: int, width: int) -> Iterator[Case]:
        x, b1, b2 = self.random(rows, width), self.random(4 * width), self.random(width)
        w1, w2 = (
            self.random(4 * width, width, scale=0.02),
            self.random(width, 4 * width, scale=0.02),
        )
        weights, work = w1.chunk(4)[:3], self.counted(rows * width**2)
        projections = self._against_eager(
            lambda: qkv(x, *(part for weight in weights for part in (weight, b2))),
            lambda: [F.linear(x, weight, b2) for weight in weights],
        )
        yield self._case(f"Q, K and V {rows}×{width}", "qkv", x, projections, operations=6 * work)
        contenders = self._against_eager(
            lambda: ff.feed_forward(x, w1, b1, w2, b2),
            lambda: F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2),
        )
        name, op = f"feed-forward {rows}×{width}", "feed_forward"
        yield self._case(name, op, x, contenders, operations=16 * work)
        yield self._case(
            f"{name}, training",
            op,
            x,
            _training(contenders, x, w1, b1, w2, b2),
            operations=48 * work,
        )

    def _case(
        self, name: str, op: str, first: Tensor, contenders: Contenders, **limits: int
    ) -> Case:
        is_float32 = first.dtype == torch.float32
        is_small = max(first.numel(), limits.get("operations", 0) // 2048) <= backends.SMALL
        kind = "small" if is_small and not is_float32 else "float32" if is_float32 else "half"
        return Case(
            name + (", float32" if is_float32 else ""), contenders, op=op, kind=kind, **limits
        )

    def _against_eager(self, ours: Callable[[], Any], eager: Callable[[], Any]) -> Contenders:
        peers = compiled_peers(eager, self.tiny) if self.compiled else {}
        return {OURS: ours, "eager": eager, **peers}

    def _against_attention(
        self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False
    ) -> Contenders:
        contenders = _against_sdpa(q, k, v, is_causal=is_causal)
        if self.compiled:
            length = q.shape[2]
            causal = (
                create_block_mask(
                    lambda b, h, i, j: i >= j, None, None, length, length, self.device
                )
                if is_causal
                else None
            )
            flex = flex_attention if self.tiny else torch.compile(flex_attention, dynamic=False)
            contenders["FlexAttention"] = partial(flex, q, k, v, block_mask=causal)
        return contenders


def compiled_peers(function: Any, tiny: bool) -> dict[str, Any]:
    """Compiled afresh for each case, and so for its very shapes. A rehearsal only traces."""
    torch.compiler.reset()
    return {
        f"torch.compile, {mode}": torch.compile(
            function, dynamic=False, **({"backend": "eager"} if tiny else {"mode": mode})
        )
        for mode in ("default", "reduce-overhead")
    }


def _against_sdpa(*args: Tensor, **options: Any) -> dict[str, Callable[[], Tensor]]:
    def sdpa(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*args, **options)

    peers = {name: partial(sdpa, backend) for name, backend in SDPA_BACKENDS.items()}
    return {OURS: partial(ff.attention, *args, **options), **peers}


def _training(contenders: dict[str, Any], *leaves: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Forward and backward. The first leaf has the output's shape, and serves as its gradient."""

    @torch.enable_grad()
    def step(forward: Callable[[], Tensor]) -> Tensor:
        return torch.autograd.grad(forward(), leaves, leaves[0].detach())[0]

    for leaf in leaves:
        leaf.requires_grad_()
    return {name: partial(step, forward) for name, forward in contenders.items()}
