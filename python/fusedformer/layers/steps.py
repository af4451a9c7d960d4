"""The steps that a layer is made of, each as a call of an op or of an opaque module."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.context import Angles, Context, separate
from fusedformer.layers.description import (
    Adapted,
    Attention,
    Dense,
    Dropout,
    FeedForward,
    Norm,
    NormKind,
    Opaque,
    Projection,
    Scale,
)
from fusedformer.layers.disentangled import queries_and_bias
from fusedformer.layers.half_weight import HalfWeight
from fusedformer.ops.add_norm import add_layer_norm, add_rms_norm, drop
from fusedformer.ops.attention import attend_in_any_layout
from fusedformer.ops.autocast import autocasts
from fusedformer.ops.feed_forward import feed_forward
from fusedformer.ops.int8_linear import int8_linear
from fusedformer.ops.linear import linear
from fusedformer.ops.low_rank import low_rank_linear
from fusedformer.ops.qkv import qkv
from fusedformer.ops.rotary import rotary
from fusedformer.ops.varlen_attention import varlen_attention
from fusedformer.reference.activation import ACTIVATIONS


class Steps:
    """These serve any layer, under any tracer. Autograd records each op by itself."""

    def project(self, x: Tensor, leaf: Projection, activation: Any = None) -> Tensor:
        if isinstance(leaf, Opaque):
            return _activate(leaf.module(x), activation)
        if isinstance(activation, Opaque):
            return activation.module(self.project(x, leaf))
        if isinstance(leaf, Adapted):
            return _activate(_adapt(x, leaf), activation)
        if leaf.is_int8:
            return int8_linear(x, *leaf.read_int8(), activation)
        weight, bias = leaf.read()
        if isinstance(weight, HalfWeight):
            return _activate(weight.project(x, bias), activation)
        return linear(x, weight, bias, activation)

    def project_all(self, x: Tensor, leaves: Sequence[Any]) -> Sequence[Tensor]:
        if len(leaves) == 3 and all(map(_is_float, leaves)):
            return qkv(x, *leaves[0].read(), *leaves[1].read(), *leaves[2].read())
        return [self.project(x, leaf) for leaf in leaves]

    def separate(self, projected: Sequence[Tensor]) -> Sequence[Tensor]:
        return separate(projected)

    def rotate(self, x: Tensor, angles: Angles, norm: Norm | None) -> Tensor:
        return rotary(x, *angles) if norm is None else rotary(x, *angles, norm.read()[0], norm.eps)

    def attend(self, projected: Sequence[Tensor], body: Attention, context: Context) -> Tensor:
        query, key, value = separate(projected)
        packing, bias = context.packing, context.mask.bias
        if packing is not None and context.packs_attention:
            query, key, value = (
                context.split_heads(x, body.head_size) for x in (query, key, value)
            )
            if packing.keys is not None:
                key, value = key.index_select(0, packing.keys), value.index_select(0, packing.keys)
            offsets: Any = context.offsets()
            out = varlen_attention(
                query,
                key,
                value,
                *offsets,
                dropout_p=body.dropout,
                is_causal=context.mask.is_causal,
                scale=body.scale,
                enable_gqa=True,
                window_size=context.mask.window,
                relative_bias=bias,
            )
            return context.join_heads(out)
        if packing is not None and not body.reads_memory:
            key, value = packing.unpack(key), packing.unpack(value)
        key, value = (context.split_heads(x, body.head_size) for x in (key, value))
        if context.cache is not None:
            cached = context.extend_cache(body, key, value)
            # A prompt with no mask is all there is, and a static cache would add its empty rest.
            key, value = (key, value) if context.pools and bias is None else cached
        return self.attend_to(query, key, value, body, context)

    def attend_to(
        self, query: Tensor, key: Tensor, value: Tensor, body: Attention, context: Context
    ) -> Tensor:
        """To padded keys and values that are split into heads."""
        packing, mask = context.packing, context.mask_for(body.reads_memory)
        bias: Any = mask.bias
        if packing is not None:
            query = query.transpose(0, 1) if context.pools else packing.unpack(query)
        query = context.split_heads(query, body.head_size)
        if bias is not None and context.cache is not None and 1 < bias.shape[-1] < key.shape[2]:
            # The rest of a static cache is empty.
            key, value = key[:, :, : bias.shape[-1]], value[:, :, : bias.shape[-1]]
        if body.disentangled is not None:
            table: Any = mask.distances and self.add(
                mask.distances.embeddings, None, body.disentangled.dropout
            )
            query, bias = queries_and_bias(
                query, key, bias, mask.distances, body, partial(self.project, table)
            )
        is_grouped = bool(key.shape[1] != query.shape[1])
        out = attend_in_any_layout(
            query,
            key,
            value,
            bias,
            body.dropout,
            mask.is_causal,
            body.scale,
            is_grouped,
            mask.window,
        )
        out = context.join_heads(out)
        if packing is None:
            return out
        return out.transpose(0, 1) if context.pools else packing.pack(out)

    def feed_forward(self, x: Tensor, body: FeedForward) -> Tensor:
        expand, activation, dropout, contract, up = body[:5]
        parts: Any = body
        has_only_kernels = not any(isinstance(part, (Adapted, Opaque)) for part in body[:5])
        if has_only_kernels and not (parts.expand.is_int8 or parts.contract.is_int8):
            (w1, b1), (w2, b2) = parts.expand.read(), parts.contract.read()
            w_up, b_up = (None, None) if up is None else parts.up.read()
            if w2.dtype == w1.dtype and b_up is None:
                return feed_forward(
                    x, w1, b1, w2, b2, parts.activation, up=w_up, dropout_p=parts.dropout
                )
        if isinstance(contract, Adapted) and not (isinstance(activation, Opaque) or dropout):
            hidden, gate = self.expand(x, body)
            if not body.casts_hidden or hidden.dtype is not torch.float16:
                return _adapt(hidden, contract, activation, gate)
            hidden = _gated(hidden, activation, gate)
        elif body.is_stacked:
            hidden, gate = self.expand(x, body)
            hidden = _gated(hidden, activation, gate)
        elif has_only_kernels and up is not None and parts.expand.is_int8:
            rows, bias = parts.expand.read_int8()
            hidden = int8_linear(x, rows, bias, parts.activation, self.project(x, up))
        else:
            hidden = self.project(x, expand, activation)
            hidden = hidden if up is None else hidden * self.project(x, up)
        hidden = self.add(hidden, None, dropout)
        weight = contract.module.weight if body.casts_hidden else None
        if isinstance(weight, Tensor) and weight.is_floating_point():
            hidden = hidden.to(weight.dtype)
        return self.project(hidden, contract)

    def expand(self, x: Tensor, body: FeedForward) -> Sequence[Any]:
        """The activation's input, and the gate if there is one."""
        hidden = self.project(x, body.expand)
        if body.is_stacked:
            return hidden.chunk(2, -1)
        return hidden, None if body.up is None else self.project(x, body.up)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, dropout: Dropout, norm: Norm | Opaque
    ) -> Tensor:
        """`norm(dropout(x) + residual)`"""
        return self._add_norm(x, residual, dropout, norm, False)

    def add_norm_and_sum(
        self, x: Tensor, residual: Tensor, dropout: Dropout, norm: Norm | Opaque
    ) -> tuple[Tensor, Tensor]:
        return self._add_norm(x, residual, dropout, norm, True)

    def _add_norm(
        self, x: Tensor, residual: Tensor | None, dropout: Dropout, norm: Norm | Opaque, both: bool
    ) -> Any:
        if isinstance(norm, Opaque) or norm.width != x.shape[-1]:
            total = self.add(x, residual, dropout)
            return (norm.module(total), total) if both else norm.module(total)
        if isinstance(dropout, Opaque):
            x, dropout = dropout.module(x), 0.0
        weight, bias = norm.read()
        if norm.kind is NormKind.LAYER or weight is None:
            return add_layer_norm(
                x, residual, weight, bias, norm.eps, dropout_p=dropout, return_sum=both
            )
        out = add_rms_norm(x, residual, weight, norm.eps, dropout_p=dropout, return_sum=both)
        normed = out[0] if both else out
        if norm.kind is NormKind.T5:  # which carries a float32 sum through a float16 model
            normed = normed.to(weight.dtype)
        elif norm.kind is NormKind.RMS and normed.dtype != weight.dtype:
            normed = normed.to(torch.promote_types(normed.dtype, weight.dtype))
        return (normed, out[1]) if both else normed

    def scale(self, x: Tensor, leaf: Scale | Opaque) -> Tensor:
        return leaf.module(x) if isinstance(leaf, Opaque) else x * leaf.read()[0]

    def add(self, x: Tensor, residual: Tensor | None, dropout: Dropout) -> Tensor:
        """`dropout(x) + residual`"""
        if isinstance(dropout, Opaque):
            x = dropout.module(x)
        elif dropout:
            # Backward keeps this result, and callers may write to theirs: so it is added apart.
            x = drop(x, dropout)
        return x if residual is None else x + residual

    def pool(self, x: Tensor, context: Context) -> Tensor:
        return context.pooled(x)


def _is_float(leaf: Projection) -> bool:
    return isinstance(leaf, Dense) and not leaf.is_int8


def _activate(x: Tensor, activation: str | Opaque | None) -> Tensor:
    return (activation.module if isinstance(activation, Opaque) else ACTIVATIONS[activation])(x)


def _gated(x: Tensor, activation: str | Opaque | None, gate: Tensor | None) -> Tensor:
    return _activate(x, activation) if gate is None else _activate(x, activation) * gate


def _adapt(x: Tensor, leaf: Adapted, activation: str | None = None, gate: Any = None) -> Tensor:
    """`leaf(activation(x) * gate)`"""
    (weight, bias), down, up = leaf.base.read(), leaf.down.read()[0], leaf.up.read()[0]
    if down.dtype is weight.dtype or autocasts(down):
        return low_rank_linear(
            x, weight, bias, down, up, leaf.scaling, leaf.dropout, activation, gate
        )
    # PEFT keeps a half-precision model's adapters in float32.
    x = _gated(x, activation, gate)
    out = linear(x, weight, bias)
    low = linear(STEPS.add(x.to(down.dtype), None, leaf.dropout), down) * leaf.scaling
    return (out + linear(low, up)).to(out.dtype)


STEPS = Steps()
