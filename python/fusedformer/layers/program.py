"""Layers in the form that the C++ loop reads, which runs any number of them in one call.

That is for inference. A short query would otherwise spend much of its time in Python, and most of
it on a GPU. csrc/bindings/layers.cpp decodes what is encoded here.
"""

from collections.abc import Sequence
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.context import Context
from fusedformer.layers.description import Attention, Dense, FeedForward, Layer, Norm, Sublayer
from fusedformer.ops.arguments import ACTIVATION_CODES
from fusedformer.ops.direct import direct_kernels
from fusedformer.ops.tracing import PLAIN_TENSORS

_SELF_ATTENTION, _CROSS_ATTENTION, _FEED_FORWARD = range(3)
_ABSENT = -1
# Ctrl-C takes effect between calls, so one is kept to about a second on two cores.
_MOST_MULTIPLY_ADDS, _MOST_LAYERS = 1 << 36, 128
_requires_grad = attrgetter("requires_grad")


class Unsupported(Exception):
    """A weight is computed on demand, or is no plain tensor."""


class Program:
    def __init__(self, layers: Sequence[Layer]) -> None:
        # Weight i is `self._tables[i][self._names[i]]`, whatever that holds at the time of a call.
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._places: dict[tuple[int, str], int] = {}
        self._starts, codes, numbers = [0], [], []
        for layer in layers:
            for sublayer in layer.sublayers:
                code, scalars = self._encode(sublayer)
                codes.append(code)
                numbers.append(scalars)
            self._starts.append(len(codes))
        self._codes = torch.tensor(codes, dtype=torch.int64, device="cpu")
        self._numbers = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        first: Any = layers[0].sublayers[0].body
        self._first_projection: Dense = first.projections[0]
        bodies: list[Any] = [sublayer.body for layer in layers for sublayer in layer.sublayers]
        self._widest_head = max(getattr(body, "head_size", 0) for body in bodies)
        self._norms = {"add_layer_norm" if code[2] else "add_rms_norm" for code in codes}
        self._weights_in_layer = sum(x.numel() for x in self.weights()) // len(layers)

    def weights(self) -> list[Tensor]:
        return list(map(getitem, self._tables, self._names))

    def _encode(self, sublayer: Sublayer) -> tuple[list[int], list[float]]:
        body: Any = sublayer.body
        norm: Any = sublayer.norm_before or sublayer.norm_after
        products: list[Any]
        if isinstance(body, Attention):
            kind = _CROSS_ATTENTION if body.reads_memory else _SELF_ATTENTION
            *single, stacked = parts = list[Any](body.projections)
            products = [*single, *stacked.split(4 - len(parts)), body.output]
            detail, scale = body.head_size, body.scale
        else:
            assert isinstance(body, FeedForward)
            kind, products = _FEED_FORWARD, [body.expand, body.up, None, body.contract]
            detail, scale = ACTIVATION_CODES[body.activation], 0.0  # type: ignore[index]
        code = [
            kind,
            sublayer.norm_before is not None,
            norm.is_centered,
            detail,
            *self._enter(norm),
        ]
        for dense in products:
            code += (
                (_ABSENT, _ABSENT, False, 0, 1, 1)
                if dense is None
                else (*self._enter(dense), dense.is_transposed, *dense.share)
            )
        return code, [norm.eps, scale]

    def _enter(self, leaf: Dense | Norm) -> list[int]:
        """The places of a leaf's weight and bias."""
        table, places = leaf.module._parameters, []
        for name in leaf.names:
            if name is not None and type(table.get(name, ...)) not in (*PLAIN_TENSORS, type(None)):
                raise Unsupported
            if name is None or table[name] is None:
                places.append(_ABSENT)
                continue
            places.append(self._places.setdefault((id(table), name), len(self._tables)))
            if places[-1] == len(self._tables):
                self._tables.append(table)
                self._names.append(name)
        return places

    def run(self, x: Tensor, context: Context, pools: bool) -> Tensor | None:
        """None where this does not apply."""
        (bias, is_causal, _), (memory_bias, memory_is_causal, _) = context.mask, context.memory_mask
        memory, weights = context.memory, self.weights()
        if torch.is_grad_enabled() and any(map(_requires_grad, weights)):
            return None
        kernels = direct_kernels("linear", x, memory, bias, memory_bias)
        if kernels is None or not kernels.suits_layers(
            x, self._first_projection.read()[0], self._widest_head
        ):
            return None
        if not x.is_cpu and any(
            direct_kernels(op, x) is None for op in ("attention", *self._norms)
        ):
            return None
        if context.is_sequence_first:
            x, memory = x.transpose(0, 1), None if memory is None else memory.transpose(0, 1)
        cu_seq, _, longest, _ = context.offsets()
        memory = None if memory is None else memory.contiguous()
        shared = bias, cu_seq, memory, memory_bias, longest, is_causal, memory_is_causal

        count = len(self._starts) - 1
        work = max(1, x.numel() // max(1, x.shape[-1]) * self._weights_in_layer)
        step = max(1, min(_MOST_LAYERS, _MOST_MULTIPLY_ADDS // work))
        for first in range(0, count, step):
            rows = self._starts[first], self._starts[min(count, first + step)]
            pooled, first_offsets, shape = _ABSENT, None, tuple(x.shape)
            if pools and first + step >= count:
                pooled, shape = self._starts[-2], (shape[0], 1, shape[2])
                if context.packing is not None:
                    first_offsets = context.packing.one_query_each()
                    shape = 1, context.packing.samples, shape[2]
            program = weights, self._codes, self._numbers, *rows
            try:
                kernels.layers(
                    x.contiguous(),
                    *program,
                    *shared,
                    pooled,
                    first_offsets,
                    out := x.new_empty(shape),
                )
            except ValueError:
                return None  # the ops say what is wrong, or can serve it
            x = out
        return x.transpose(0, 1).contiguous() if context.is_sequence_first else x
