"""Fused Transformer kernels for PyTorch."""

import torch.fx as _fx

from fusedformer import nn
from fusedformer.backends import backend, hopper_products
from fusedformer.backends.cpu import instruction_set
from fusedformer.models.explain import explain
from fusedformer.models.fuse import fuse, unfuse
from fusedformer.models.quantize import quantize
from fusedformer.ops.add_norm import add_layer_norm, add_rms_norm
from fusedformer.ops.attention import attention
from fusedformer.ops.cross_entropy import linear_cross_entropy
from fusedformer.ops.feed_forward import feed_forward
from fusedformer.ops.linear import linear
from fusedformer.ops.softmax import softmax
from fusedformer.ops.varlen_attention import varlen_attention

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "backend",
    "explain",
    "feed_forward",
    "fuse",
    "hopper_products",
    "instruction_set",
    "linear",
    "linear_cross_entropy",
    "nn",
    "quantize",
    "softmax",
    "unfuse",
    "varlen_attention",
]

# torch.fx then records a call such as `ff.linear(...)` whole.
for _op in (
    add_layer_norm,
    add_rms_norm,
    attention,
    feed_forward,
    linear,
    linear_cross_entropy,
    softmax,
    varlen_attention,
):
    _fx.wrap(_op.__name__)
