"""What the GPU script times. The first contender of a case is fusedformer."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedformer as ff
from fusedformer.cli.batches import sample_lengths, token_batch

SDPA_BACKENDS = {
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA math": SDPBackend.MATH,
}


@dataclass
class Case:
    name: str
    contenders: dict[str, Callable[[], Tensor]]
    bytes_moved: int = 0  # the fewest possible, for a case that memory bounds
    operations: int = 0


class Cases:
    def __init__(self, device: str, tiny: bool) -> None:
        self.device, self.tiny = device, tiny

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=self.device) * scale).bfloat16()

    def sizes(self, tiny: Any, *real: Any) -> tuple[Any, ...]:
        return (tiny,) if self.tiny else real

    def ops(self) -> Iterator[Case]:
        for rows, width in self.sizes(
            (4, 32), (16, 768), (32768, 768), (32768, 4096), (2048, 32768)
        ):
            yield from self.rowwise(rows, width)
        for shape in self.sizes(
            (1, 2, 9, 16), (1, 12, 128, 64), (32, 12, 512, 64), (4, 16, 4096, 128)
        ):
            yield from self.attention(*shape)
        yield self.decoding(*self.sizes((1, 2, 9, 16), (4, 16, 8192, 128))[0])
        yield self.ragged([5, 2] if self.tiny else sample_lengths("passages", 128, seed=0))
        for rows, width in self.sizes((4, 16), (128, 768), (16384, 768), (16384, 2048)):
            yield from self.feed_forward(rows, width)

    def rowwise(self, rows: int, width: int) -> Iterator[Case]:
        x, residual, weight = self.random(rows, width), self.random(rows, width), self.random(width)
        softmax = {
            "fused": lambda: ff.softmax(x, scale=0.5),
            "eager": lambda: (x * 0.5).softmax(-1),
        }
        yield Case(f"softmax {rows}×{width}", softmax, 2 * x.nbytes)
        norm = {
            "fused": lambda: ff.add_layer_norm(x, residual, weight, weight),
            "eager": lambda: F.layer_norm(x + residual, (width,), weight, weight),
        }
        yield Case(f"add + LayerNorm {rows}×{width}", norm, 3 * x.nbytes)
        yield Case(
            f"add + LayerNorm {rows}×{width}, training",
            _training(norm, x, residual, weight),
            7 * x.nbytes,
        )

    def attention(self, samples: int, heads: int, length: int, width: int) -> Iterator[Case]:
        q, k, v = (self.random(samples, heads, length, width) for _ in range(3))
        bias, size = self.random(1, heads, length, length), f"{samples}×{heads}×{length}×{width}"
        operations = 4 * q.numel() * length
        yield Case(f"attention {size}", _against_sdpa(q, k, v), operations=operations)
        yield Case(
            f"attention {size}, causal",
            _against_sdpa(q, k, v, is_causal=True),
            operations=operations // 2,
        )
        yield Case(f"attention {size}, training", _training(_against_sdpa(q, k, v), q, k, v))
        yield Case(
            f"attention {size}, training a bias",
            _training(_against_sdpa(q, k, v, bias), q, k, v, bias),
        )

    def decoding(self, samples: int, heads: int, length: int, width: int) -> Case:
        q, k, v = (self.random(samples, heads, n, width) for n in (1, length, length))
        return Case(
            f"decoding {samples}×{heads}×{length}×{width}", _against_sdpa(q, k, v), 2 * k.nbytes
        )

    def ragged(self, lengths: list[int]) -> Case:
        real = token_batch(lengths)["attention_mask"].bool().to(self.device)
        padded = self.random(3, *real.shape, 2 if self.tiny else 12, 64)
        packed, offsets = padded[:, real], torch.tensor([0, *lengths], device=self.device).cumsum(0)
        contenders = _against_sdpa(*padded.transpose(2, 3), real[:, None, None])
        contenders["fused"] = partial(
            ff.varlen_attention, *packed, offsets, offsets, max(lengths), max(lengths)
        )
        return Case(f"attention on {len(lengths)} ragged passages", contenders)

    def feed_forward(self, rows: int, width: int) -> Iterator[Case]:
        x, b1, b2 = self.random(rows, width), self.random(4 * width), self.random(width)
        w1, w2 = (
            self.random(4 * width, width, scale=0.02),
            self.random(width, 4 * width, scale=0.02),
        )
        contenders = {
            "fused": lambda: ff.feed_forward(x, w1, b1, w2, b2),
            "eager": lambda: F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2),
        }
        yield Case(f"feed-forward {rows}×{width}", contenders, operations=16 * rows * width**2)
        yield Case(
            f"feed-forward {rows}×{width}, training", _training(contenders, x, w1, b1, w2, b2)
        )

    def models(self) -> Iterator[Case]:
        small = {
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 64,
        }
        config = transformers.BertConfig(**(small if self.tiny else {}))
        stock = transformers.BertForSequenceClassification(config).to(self.device, torch.bfloat16)
        models = {"fused": ff.fuse(copy.deepcopy(stock)), "Hugging Face SDPA": stock}
        workloads = {
            "1 query": [32],
            "64 pairs": sample_lengths("pairs", 64, seed=0),
            "64 passages": sample_lengths("passages", 64, seed=0),
            "64×512": [512] * 64,
        }
        for name, lengths in ({"2 queries": [5, 3]} if self.tiny else workloads).items():
            batch = {key: x.to(self.device) for key, x in token_batch(lengths).items()}
            for suffix, training in (("", False), (", training", True)):
                for model in models.values():
                    model.train(training)
                yield Case(
                    f"bert-base, {name}{suffix}",
                    {peer: partial(_step, model, batch) for peer, model in models.items()},
                )


def _step(model: Any, batch: dict[str, Tensor]) -> Tensor:
    with torch.set_grad_enabled(model.training):
        logits = model(**batch).logits
        if model.training:
            torch.autograd.grad(logits.sum(), list(model.parameters()))
    return logits


def _against_sdpa(*args: Tensor, **options: Any) -> dict[str, Callable[[], Tensor]]:
    def sdpa(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*args, **options)

    peers = {name: partial(sdpa, backend) for name, backend in SDPA_BACKENDS.items()}
    return {"fused": partial(ff.attention, *args, **options), **peers}


def _training(contenders: dict[str, Any], *leaves: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Forward and backward. The first leaf has the output's shape, and serves as its gradient."""

    @torch.enable_grad()
    def step(forward: Callable[[], Tensor]) -> Tensor:
        return torch.autograd.grad(forward(), leaves, leaves[0].detach())[0]

    for leaf in leaves:
        leaf.requires_grad_()
    return {name: partial(step, forward) for name, forward in contenders.items()}
