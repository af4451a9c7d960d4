"""The fused blocks under both `ff.nn` and `ff.fuse`.

Each takes a model's own modules and reads their weights at every call. A module with a hook, an
adapter or an unknown class is called instead, and the rest of the block stays fused.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.nn.inspection import activation_name, is_plain, is_rms_norm, is_transposed_linear
from fusedformer.nn.packing import Packing
from fusedformer.ops.add_norm import add_layer_norm, add_rms_norm, drop
from fusedformer.ops.arguments import activation_code
from fusedformer.ops.encoder_layer import encoder_layer
from fusedformer.ops.feed_forward import feed_forward as fused_feed_forward
from fusedformer.ops.linear import linear
from fusedformer.ops.qkv import qkv
from fusedformer.ops.varlen_attention import varlen_attention

# A function of the tokens, the dropout that follows it, and its norm.
Sublayer = tuple[Callable[[Tensor], Tensor], Any, Any]


def project(x: Tensor, module: Any, activation: Any = None) -> Tensor:
    if (parameters := linear_parameters(module)) is None:
        x = module(x)
    elif activation is None or (name := activation_name(activation)) is None:
        x = linear(x, *parameters)
    else:
        return linear(x, parameters[0], parameters[1], name)
    return x if activation is None else activation(x)


def project_qkv(x: Tensor, query: Any, key: Any, value: Any) -> Sequence[Tensor]:
    if (parameters := linear_parameters(query, key, value)) is not None:
        return qkv(x, *parameters)
    return project(x, query), project(x, key), project(x, value)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_size: int,
    packing: Packing,
    dropout_p: float,
    scale: float | None = None,
    relative_bias: Tensor | None = None,
) -> Tensor:
    """Attention on packed tokens, as (1, tokens, heads * head_size)."""
    _, tokens, width = query.shape
    heads = width // head_size
    out = varlen_attention(
        query.view(tokens, heads, head_size),
        packing.keys(key.view(-1, heads, head_size)),
        packing.keys(value.view(-1, heads, head_size)),
        packing.cu_seq_q,
        packing.cu_seq_k,
        packing.max_q,
        packing.max_k,
        dropout_p=dropout_p,
        scale=scale,
        relative_bias=relative_bias,
    )
    return out.reshape(1, tokens, width)


def feed_forward(
    x: Tensor,
    expand: Any,
    activation: Any,
    dropout: Any,
    contract: Any,
    up: Any = None,
    casts_hidden: bool = False,
) -> Tensor:
    """With `up`, the activation is multiplied by that module's output. With `casts_hidden`,
    the second product may have a dtype of its own."""
    name, dropout_p = activation_name(activation), dropout_rate(dropout)
    parameters = linear_parameters(expand, contract, *(() if up is None else (up,)))
    if name and dropout_p is not None and parameters is not None:
        w1, b1, w2, b2, *gate = parameters
        w_up, b_up = gate or (None, None)
        if w2.dtype == w1.dtype and b_up is None:
            return fused_feed_forward(x, w1, b1, w2, b2, name, up=w_up, dropout_p=dropout_p)
    hidden = project(x, expand, activation)
    hidden = add(hidden if up is None else hidden * project(x, up), None, dropout)
    weight = contract.weight if casts_hidden else None
    if isinstance(weight, Tensor) and weight.is_floating_point():
        hidden = hidden.to(weight.dtype)
    return project(hidden, contract)


def add_sublayers(x: Tensor, sublayers: Sequence[Sublayer], norm_first: bool) -> Tensor:
    """Adds each sublayer's output to `x` in turn, with its norm before it or after the addition."""
    if not norm_first:
        for function, dropout, norm in sublayers:
            x = add_norm(function(x), x, dropout, norm)
        return x
    # Each residual addition is fused with the norm of the sublayer that follows it.
    function, pending_dropout, norm = sublayers[0]
    branch = function(add_norm(x, None, None, norm))
    for function, dropout, norm in sublayers[1:]:
        normed, x = add_norm(branch, x, pending_dropout, norm, return_sum=True)
        branch, pending_dropout = function(normed), dropout
    return add(branch, x, pending_dropout)


def add_norm(
    x: Tensor, residual: Tensor | None, dropout: Any, norm: Any, return_sum: bool = False
) -> Any:
    """`norm(dropout(x) + residual)`, and the sum too with `return_sum`."""
    dropout_p = dropout_rate(dropout)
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
    if is_rms_norm(norm):
        weight, eps = norm.weight, norm.variance_epsilon
        out = add_rms_norm(x, residual, weight, eps, dropout_p=dropout_p, return_sum=return_sum)
        # T5 carries a float32 sum through a float16 model.
        return (out[0].to(weight.dtype), out[1]) if return_sum else out.to(weight.dtype)
    total = add(x, residual, dropout if dropout_p else None)
    return (norm(total), total) if return_sum else norm(total)


def add(x: Tensor, residual: Tensor | None, dropout: Any) -> Tensor:
    """`dropout(x) + residual`."""
    dropout_p = dropout_rate(dropout)
    if dropout_p:
        # Backward keeps this result, so the residual is added apart: callers may write to theirs.
        x = drop(x, dropout_p)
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
    relative_bias: Tensor | None = None,
) -> Tensor | None:
    """An encoder layer in one call, or None if it has to be run block by block."""
    dropout1, norm1, expand, activation, dropout2, contract, dropout3, norm2 = tail
    name, products = activation_name(activation), linear_parameters(expand, contract)
    if (
        name is None
        or products is None
        or not (_is_last_axis_norm(norm1, x) and _is_last_axis_norm(norm2, x))
        or not dropout_rate(dropout1) == dropout_rate(dropout2) == dropout_rate(dropout3) == 0
    ):
        return None
    cu_seq, longest = None, 0
    if isinstance(mask, Packing):
        if mask.cu_seq_k is not mask.cu_seq_q:
            return None
        cu_seq, longest, mask = mask.cu_seq_q, mask.max_q, None
    elif mask is not None and mask.dtype not in (torch.bool, torch.float32, x.dtype):
        return None
    parameters = (
        *attention_parameters,
        *weights_and_biases(norm1),
        *products,
        *weights_and_biases(norm2),
        relative_bias,
    )
    options = (
        head_size,
        scale,
        is_causal,
        norm1.eps,
        norm2.eps,
        activation_code("", name),
        norm_first,
    )
    return encoder_layer(x, parameters, mask, cu_seq, longest, *options)


def linear_parameters(*modules: Any) -> list[Any] | None:
    """Each weight, as (outputs, inputs), and its bias. None if any module has to be called."""
    found: list[Any] = []
    for module in modules:
        if is_plain(module, nn.Linear):
            found += weights_and_biases(module)
        elif is_transposed_linear(module):
            weight, bias = weights_and_biases(module)
            found += weight.t(), bias
        else:
            return None
    return found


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


def dropout_rate(module: Any) -> float | None:
    """Of a module, a probability or None. Gives None for a module that has to be called."""
    if module is None or isinstance(module, (int, float)):
        return float(module or 0)
    if not is_plain(module, nn.Dropout):
        return None
    return module.p if module.training else 0.0
