"""The fused blocks under both `ff.nn` and `ff.fuse`.

Each takes a model's own modules and reads their weights at every call. A module with a hook, an
adapter or an unknown class is called instead, and the rest of the block stays fused.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fusedformer.nn.inspection import activation_name, is_plain
from fusedformer.nn.packing import Packing
from fusedformer.ops.add_norm import add_layer_norm, add_rms_norm
from fusedformer.ops.attention import attention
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
        return qkv(x, query.weight, query.bias, key.weight, key.bias, value.weight, value.bias)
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
        return fused_feed_forward(
            x, expand.weight, expand.bias, contract.weight, contract.bias, name, dropout_p=dropout_p
        )
    hidden = project(x, expand, activation)
    return project(hidden if dropout is None else dropout(hidden), contract)


def add_norm(
    x: Tensor, residual: Tensor | None, dropout: Any, norm: Any, return_sum: bool = False
) -> Any:
    """`norm(dropout(x) + residual)`, and the sum too with `return_sum`."""
    dropout_p = _dropout_rate(dropout)
    if dropout_p is None:
        x, dropout_p = dropout(x), 0.0
    if is_plain(norm, nn.LayerNorm) and norm.normalized_shape == (x.shape[-1],):
        return add_layer_norm(
            x,
            residual,
            norm.weight,
            norm.bias,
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
        return add_rms_norm(x, residual, dropout_p=dropout_p, return_sum=True)[1]
    if dropout_p is None:
        x = dropout(x)
    return x if residual is None else x + residual


def _dropout_rate(module: Any) -> float | None:
    """None for a module that has to be called."""
    if module is None:
        return 0.0
    if not is_plain(module, nn.Dropout):
        return None
    return module.p if module.training else 0.0
