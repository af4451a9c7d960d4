"""Layers in the form that C++ reads. csrc/bindings/encoding.cpp decodes it."""

from collections.abc import Iterable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.description import (
    Attention,
    Dense,
    FeedForward,
    Head,
    Layer,
    Norm,
    NormKind,
    Scale,
    Sublayer,
)
from fusedformer.layers.half_weight import HalfWeight
from fusedformer.layers.int8_weight import Int8Weight
from fusedformer.layers.packed_weight import PackedWeight
from fusedformer.ops.arguments import ACTIVATION_CODES
from fusedformer.ops.tracing import PLAIN_TENSORS

_SELF_ATTENTION, _CROSS_ATTENTION, _FEED_FORWARD, _HEAD = range(4)
_AS_INPUT, _INT8, _HALVED = range(3)
ABSENT = -1
_READABLE = (*PLAIN_TENSORS, Int8Weight, HalfWeight, type(None))


class Unsupported(Exception):
    """A weight is computed on demand, or is no plain tensor."""


class Encoding:
    def __init__(self, layers: Sequence[Layer], head: Head | None = None) -> None:
        # Weight i is `self._tables[i][self._names[i]]`, whatever that holds at the time of a call.
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._places: dict[tuple[int, str], int] = {}
        self.packed_places: list[int] = []
        # Each layer's first sublayer, and the end of the last.
        self.starts, codes, numbers = [0], [], []
        for layer in layers:
            for sublayer in layer.sublayers:
                code, scalars = self._encode(sublayer)
                codes.append(code)
                numbers.append(scalars)
            self.starts.append(len(codes))
        self.first_place_of_head = len(self._tables)
        if head is not None:
            code, scalars = self._encode(Sublayer(head, 0.0, head.norm, None))  # type: ignore[arg-type]
            codes.append(code)
            numbers.append(scalars)
            self.starts[-1] += 1
        self.codes = torch.tensor(codes, dtype=torch.int64, device="cpu")
        self.numbers = torch.tensor(numbers, dtype=torch.float64, device="cpu")

    def weights(self) -> list[Tensor]:
        weights = list(map(getitem, self._tables, self._names))
        for place in self.packed_places:
            weights[place] = weights[place].packed
        return weights

    def _encode(self, sublayer: Sublayer) -> tuple[list[int], list[float]]:
        body: Any = sublayer.body
        norms: list[Any] = [sublayer.norm_before or sublayer.norm_after, sublayer.branch_norm]
        products: list[Any]
        if isinstance(body, Attention):
            kind = _CROSS_ATTENTION if body.reads_memory else _SELF_ATTENTION
            products = [*separate_projections(body), body.output]
            detail, scale = body.head_size, body.scale
            norms += body.query_norm, body.key_norm
        elif isinstance(body, Head):
            kind, products, detail, scale = _HEAD, [body.projection, None, None, None], 0, 0.0
            norms += None, None
        else:
            assert isinstance(body, FeedForward)
            kind, products = _FEED_FORWARD, [body.expand, body.up, None, body.contract]
            detail, scale = ACTIVATION_CODES[body.activation], 0.0  # type: ignore[index]
            norms += None, None
        factors: Any = sublayer.scale
        code = [kind, sublayer.norm_after is None, detail]
        code.append(ABSENT if factors is None else self.places_of(factors)[0])
        for norm in norms:
            if norm is None:
                code += 0, ABSENT, ABSENT
            else:
                code += (
                    NormKind.RMS if norm.kind is NormKind.T5 else norm.kind,
                    *self.places_of(norm),
                )
        for dense in products:
            code += (
                (ABSENT, ABSENT, False, _AS_INPUT, 0, 1, 1)
                if dense is None
                else (*self.places_of(dense), dense.is_transposed, _storage(dense), *dense.share)
            )
        return code, [scale, *(0.0 if norm is None else norm.eps for norm in norms)]

    def places_of(self, leaf: Dense | Norm | Scale) -> list[int]:
        """The places of a leaf's weight and bias."""
        table, places = leaf.module._parameters, []
        for name in leaf.names:
            if name is not None and type(table.get(name, ...)) not in _READABLE:
                raise Unsupported
            if name is None or table[name] is None:
                places.append(ABSENT)
                continue
            places.append(self._places.setdefault((id(table), name), len(self._tables)))
            if places[-1] == len(self._tables):
                self._tables.append(table)
                self._names.append(name)
                if isinstance(table[name], PackedWeight):
                    self.packed_places.append(places[-1])
        return places


def separate_projections(attention: Attention) -> list[Dense]:
    """The projections of its queries, keys and values."""
    *single, stacked = parts = list[Any](attention.projections)
    return [*single, *stacked.split(4 - len(parts))]


def norm_ops(leaves: Iterable[Any]) -> set[str]:
    norms = (x for x in leaves if isinstance(x, Norm))
    return {"add_layer_norm" if x.kind is NormKind.LAYER else "add_rms_norm" for x in norms}


def outputs_of(dense: Dense) -> int:
    return dense.read_int8()[0].outputs if dense.is_int8 else len(dense.read()[0])


def _storage(dense: Dense) -> int:
    is_halved = isinstance(dense.module._parameters[dense.names[0]], HalfWeight)
    return _INT8 if dense.is_int8 else _HALVED if is_halved else _AS_INPUT
