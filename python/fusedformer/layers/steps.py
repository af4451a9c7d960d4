"""The steps that a layer is made of, each as a call of an op or of an opaque module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.context import Context, separate
from fusedformer.layers.description import (
    Attention,
    Dense,
    Dropout,
    FeedForward,
    Norm,
    Opaque,
    Projection,
)
from fusedformer.ops.add_norm import add_layer_norm, add_rms_norm, drop
from fusedformer.ops.attention import attend_in_any_layout
from fusedformer.ops.feed_forward import feed_forward
from fusedformer.ops.linear import linear
from fusedformer.ops.qkv import qkv
from fusedformer.ops.varlen_attention import varlen_attention
from fusedformer.reference.activation import ACTIVATIONS


class Steps:
    """These serve any layer, under any tracer. Autograd records each op by itself."""

    def project(self, x: Tensor, leaf: Projection, activation: Any = None) -> Tensor:
        is_called = isinstance(activation, Opaque)
        if isinstance(leaf, Dense):
            x = linear(x, *leaf.read(), None if is_called else activation)
        else:
            x = leaf.module(x) if is_called else ACTIVATIONS[activation](leaf.module(x))
        return activation.module(x) if is_called else x

    def project_all(self, x: Tensor, leaves: Sequence[Any]) -> Sequence[Tensor]:
        if len(leaves) == 3 and all(isinstance(leaf, Dense) for leaf in leaves):
            return qkv(x, *leaves[0].read(), *leaves[1].read(), *leaves[2].read())
        return [self.project(x, leaf) for leaf in leaves]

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
                scale=body.scale,
                relative_bias=bias,
            )
            return context.join_heads(out)
        if packing is not None and not body.reads_memory:
            key, value = packing.unpack(key), packing.unpack(value)
        key, value = (context.split_heads(x, body.head_size) for x in (key, value))
        if context.cache is not None:
            key, value = context.cache.extend(body, key, value)
        return self.attend_to(query, key, value, body, context)

    def attend_to(
        self, query: Tensor, key: Tensor, value: Tensor, body: Attention, context: Context
    ) -> Tensor:
        """To padded keys and values that are split into heads."""
        packing, (bias, is_causal, _) = context.packing, context.mask_for(body.reads_memory)
        if packing is not None:
            query = query.transpose(0, 1) if context.pools else packing.unpack(query)
        query = context.split_heads(query, body.head_size)
        if bias is not None and context.cache is not None and 1 < bias.shape[-1] < key.shape[2]:
            # The rest of a static cache is empty.
            key, value = key[:, :, : bias.shape[-1]], value[:, :, : bias.shape[-1]]
        out = attend_in_any_layout(query, key, value, bias, body.dropout, is_causal, body.scale)
        out = context.join_heads(out)
        if packing is None:
            return out
        return out.transpose(0, 1) if context.pools else packing.pack(out)

    def feed_forward(self, x: Tensor, body: FeedForward) -> Tensor:
        expand, activation, dropout, contract, up = body[:5]
        if not any(isinstance(part, Opaque) for part in body[:5]):
            parts: Any = body
            (w1, b1), (w2, b2) = parts.expand.read(), parts.contract.read()
            w_up, b_up = (None, None) if up is None else parts.up.read()
            if w2.dtype == w1.dtype and b_up is None:
                return feed_forward(
                    x, w1, b1, w2, b2, parts.activation, up=w_up, dropout_p=parts.dropout
                )
        hidden = self.project(x, expand, activation)
        hidden = self.add(hidden if up is None else hidden * self.project(x, up), None, dropout)
        weight = contract.module.weight if body.casts_hidden else None
        if isinstance(weight, Tensor) and weight.is_floating_point():
            hidden = hidden.to(weight.dtype)
        return self.project(hidden, contract)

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
        if norm.is_centered or weight is None:
            return add_layer_norm(
                x, residual, weight, bias, norm.eps, dropout_p=dropout, return_sum=both
            )
        out = add_rms_norm(x, residual, weight, norm.eps, dropout_p=dropout, return_sum=both)
        # T5 carries a float32 sum through a float16 model.
        return (out[0].to(weight.dtype), out[1]) if both else out.to(weight.dtype)

    def add(self, x: Tensor, residual: Tensor | None, dropout: Dropout) -> Tensor:
        """`dropout(x) + residual`"""
        if isinstance(dropout, Opaque):
            x = dropout.module(x)
        elif dropout:
            # Backward keeps this result, and callers may write to theirs: so it is added apart.
            x = drop(x, dropout)
        return x if residual is None else x + residual

    def first_tokens(self, x: Tensor, context: Context) -> Tensor:
        if context.packing is None:
            return x[:, :1]
        return torch.index_select(x, 1, context.packing.cu_seq_q[:-1])


STEPS = Steps()
