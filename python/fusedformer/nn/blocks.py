"""The fused blocks under both `ff.nn` and `ff.fuse`.

Each takes a model's own modules and reads their weights at every call. A module with a hook, an
adapter or an unknown class is called instead, and the rest of the block stays fused.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.nn.inspection import activation_name, is_plain
from fusedformer.nn.packing import Packing
from fusedformer.ops.add_norm import add_layer_norm, add_rms_norm
from fusedformer.ops.arguments import activation_code
from fusedformer.ops.attention import attention
from fusedformer.ops.encoder_layer import encoder_layer
from fusedformer.ops.feed_forward import feed_forward as fused_feed_forward
from fusedformer.ops.linear import linear
from fusedformer.ops.qkv import qkv
from fusedformer.ops.varlen_attention import varlen_attention


def project(x: Tensor, module: Any, activation: Any = None) -> Tensor:
    if not is_plain(module, nn.Linear):
        x = module(x)
    elif activation is None or (name := activation_name(activation)) is None:
        x = linear(x, module.weight, module.bias)
    else:
        return linear(x, module.weight, module.bias, name)
    return x if activation is None else activation(x)


def project_qkv(x: Tensor, query: Any, key: Any, value: Any) -> Sequence[Tensor]:
    if is_plain(query, nn.Linear) and is_plain(key, nn.Linear) and is_plain(value, nn.Linear):
        return qkv(x, *weights_and_biases(query, key, value))
    return project(x, query), project(x, key), project(x, value)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_size: int,
    mask: Tensor | Packing | None,
    dropout_p: float,
    scale: float | None = None,
) -> Tensor:
    """Attention on (samples, tokens, heads * head_size), or on one sample of packed tokens."""
    samples, tokens, width = query.shape
    heads = width // head_size
    if isinstance(mask, Packing):
        out = varlen_attention(
            query.view(tokens, heads, head_size),
            mask.keys(key.view(-1, heads, head_size)),
            mask.keys(value.view(-1, heads, head_size)),
            mask.cu_seq_q,
            mask.cu_seq_k,
            mask.max_q,
            mask.max_k,
            dropout_p=dropout_p,
            scale=scale,
        )
    else:
        shape = (samples, tokens, heads, head_size)
        query, key, value = (x.view(shape).transpose(1, 2) for x in (query, key, value))
        out = attention(query, key, value, mask, dropout_p, scale=scale).transpose(1, 2)
    return out.reshape(samples, tokens, width)


def feed_forward(x: Tensor, expand: Any, activation: Any, dropout: Any, contract: Any) -> Tensor:
    name, dropout_p = activation_name(activation), _dropout_rate(dropout)
    if (
        name
        and dropout_p is not None
        and is_plain(expand, nn.Linear)
        and is_plain(contract, nn.Linear)
    ):
        w1, b1, w2, b2 = weights_and_biases(expand, contract)
        return fused_feed_forward(x, w1, b1, w2, b2, name, dropout_p=dropout_p)
    hidden = project(x, expand, activation)
    return project(hidden if dropout is None else dropout(hidden), contract)


def add_norm(
    x: Tensor, residual: Tensor | None, dropout: Any, norm: Any, return_sum: bool = False
) -> Any:
    """`norm(dropout(x) + residual)`, and the sum too with `return_sum`."""
    dropout_p = _dropout_rate(dropout)
    if dropout_p is None:
        x, dropout_p = dropout(x), 0.0
    if _is_last_axis_norm(norm, x):
        weight, bias = weights_and_biases(norm)
        return add_layer_norm(
            x,
            residual,
            weight,
            bias,
            norm.eps,
            dropout_p=dropout_p,
            return_sum=return_sum,
        )
    total = add(x, residual, dropout if dropout_p else None)
    return (norm(total), total) if return_sum else norm(total)


def add(x: Tensor, residual: Tensor | None, dropout: Any) -> Tensor:
    """`dropout(x) + residual`."""
    dropout_p = _dropout_rate(dropout)
    if dropout_p:
        # Even with its norm thrown away this is faster than torch's dropout, and stores no mask.
        # Backward keeps that sum, so the residual is added apart: callers may write to the result.
        x = add_rms_norm(x, None, dropout_p=dropout_p, return_sum=True)[1]
    elif dropout_p is None:
        x = dropout(x)
    return x if residual is None else x + residual


class LayerTail(NamedTuple):
    """An encoder layer's modules after attention. The dropouts may be None."""

    attention_dropout: Any
    norm1: Any
    expand: Any
    activation: Any
    hidden_dropout: Any
    contract: Any
    output_dropout: Any
    norm2: Any


def whole_layer(
    x: Tensor,
    attention_parameters: Sequence[Any],
    tail: LayerTail,
    mask: Tensor | Packing | None,
    head_size: int,
    scale: float,
    is_causal: bool = False,
    norm_first: bool = False,
) -> Tensor | None:
    """An encoder layer in one call, or None if it has to be run block by block."""
    dropout1, norm1, expand, activation, dropout2, contract, dropout3, norm2 = tail
    name = activation_name(activation)
    if (
        name is None
        or not (is_plain(expand, nn.Linear) and is_plain(contract, nn.Linear))
        or not (_is_last_axis_norm(norm1, x) and _is_last_axis_norm(norm2, x))
        or not _dropout_rate(dropout1) == _dropout_rate(dropout2) == _dropout_rate(dropout3) == 0
    ):
        return None
    cu_seq = None
    if isinstance(mask, Packing):
        if mask.cu_seq_k is not mask.cu_seq_q:
            return None
        cu_seq, mask = mask.cu_seq_q, None
    elif mask is not None and mask.dtype not in (torch.bool, torch.float32, x.dtype):
        return None
    parameters = *attention_parameters, *weights_and_biases(norm1, expand, contract, norm2)
    options = (
        head_size,
        scale,
        is_causal,
        norm1.eps,
        norm2.eps,
        activation_code("", name),
        norm_first,
    )
    return encoder_layer(x, parameters, mask, cu_seq, *options)


def weights_and_biases(*modules: nn.Module) -> list[Any]:
    found: list[Any] = []
    for module in modules:
        # Module.__getattr__ costs ten times the lookup. FSDP's views are plain attributes.
        own = module._parameters
        found += (
            (own["weight"], own["bias"])
            if "weight" in own and "bias" in own
            else (module.weight, module.bias)
        )
    return found


def _is_last_axis_norm(module: Any, x: Tensor) -> bool:
    return is_plain(module, nn.LayerNorm) and module.normalized_shape == (x.shape[-1],)


def _dropout_rate(module: Any) -> float | None:
    """None for a module that has to be called."""
    if module is None:
        return 0.0
    if not is_plain(module, nn.Dropout):
        return None
    return module.p if module.training else 0.0
