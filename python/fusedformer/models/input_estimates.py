"""Estimating the input of each product in a model's known layers, without running the model.

A norm's weight and bias give each channel's spread and mean. Taking the channels as independent
carries those through a product. Only the rounding depends on this, so a norm outside the layers may
be guessed from the modules' names.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.layers.description import Attention, Dense, FeedForward, Layer, Norm
from fusedformer.layers.norms import as_norm
from fusedformer.models.coverage import layer_of
from fusedformer.reference.activation import ACTIVATIONS

Norms = dict[str, Norm]

# A large bias marks a channel with outliers, whatever its weight. Counting it so much cuts
# RoBERTa's error by a quarter, and anything from 10 to 40 does about as well.
_OUTLIER_PER_BIAS = 10


class Estimate(NamedTuple):
    """For each channel."""

    spread: Tensor
    mean: Tensor


Estimator = Callable[[], Estimate | None]


def products_by_input(model: nn.Module) -> Iterator[tuple[list[Dense], Estimator]]:
    """Products that read one input, and how to estimate it."""
    modules = dict(model.named_modules())
    norms = {name: norm for name, x in modules.items() if (norm := as_norm(x)) is not None}
    last_norms: dict[str, Any] = {}
    for name, module in modules.items():
        if (layer := layer_of(module)) is None:
            continue
        stack = name.rpartition(".")[0]
        before = last_norms[stack] if stack in last_norms else _embeddings_norm(name, norms)
        for leaves, estimator in _in_layer(layer, before, _encoders_norm(name, norms)):
            if products := [x for x in leaves if isinstance(x, Dense)]:
                yield products, estimator
        last_norms[stack] = layer.sublayers[-1].norm_after


def _in_layer(layer: Layer, before: Any, memory: Norm | None) -> Iterator[tuple[Any, Estimator]]:
    for sublayer in layer.sublayers:
        body, norm = sublayer.body, sublayer.norm_before or before
        if isinstance(body, FeedForward):
            yield (body.expand, body.up), partial(_after_norm, norm)
            yield (body.contract,), partial(_gated, body, norm)
        elif isinstance(body, Attention):
            own = body.projections[:1] if body.reads_memory else body.projections
            yield own, partial(_after_norm, norm)
            yield body.projections[len(own) :], partial(_after_norm, memory)
            yield (body.output,), unknown
        before = sublayer.norm_after


def _after_norm(norm: Any) -> Estimate | None:
    if not isinstance(norm, Norm):
        return None
    weight, bias = norm.read()
    ones = torch.ones(norm.width, dtype=torch.float32, device="cpu")
    gain, mean = ones * (1 if weight is None else weight), ones * (0 if bias is None else bias)
    return Estimate(torch.hypot(gain, _OUTLIER_PER_BIAS * mean), mean)


def _after_product(product: Any, x: Estimate | None) -> Estimate | None:
    if x is None or not isinstance(product, Dense) or product.is_int8:
        return None
    weight, bias = product.read()
    if weight.shape[1] != len(x.mean):
        return None
    mean = weight.float() @ x.mean
    return Estimate((weight * x.spread).norm(dim=1), mean if bias is None else mean + bias)


def _gated(body: FeedForward, norm: Any) -> Estimate | None:
    """A product of two projections is very uneven. Other hidden values gain nothing from this."""
    up = _after_product(body.up, _after_norm(norm))
    x = up and _after_product(body.expand, _after_norm(norm))
    if up is None or x is None or not isinstance(body.activation, str):
        return None
    normal = torch.special.ndtri(torch.linspace(1 / 64, 63 / 64, 32, out=x.mean.new_empty(32)))
    activated = ACTIVATIONS[body.activation](normal[:, None] * x.spread + x.mean)
    return Estimate(activated.std(0) * up.spread, torch.zeros_like(x.mean))


def unknown() -> None:
    return None


def _embeddings_norm(layer: str, norms: Norms) -> Norm | None:
    """The nearest one."""
    steps = layer.split(".")
    for depth in range(len(steps) - 1, -1, -1):
        prefix = "".join(f"{step}." for step in steps[:depth])
        for name, norm in norms.items():
            if name.startswith(prefix) and "emb" in name.removeprefix(prefix):
                return norm
    return None


def _encoders_norm(layer: str, norms: Norms) -> Norm | None:
    """The last one of the encoder beside a decoder's layer."""
    owner, is_in_decoder, _ = layer.rpartition("decoder.")
    names = [x for x in norms if x.startswith(f"{owner}encoder.") and "emb" not in x]
    return norms[names[-1]] if is_in_decoder and names else None
