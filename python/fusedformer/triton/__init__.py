"""The Triton backend: kernels and their launchers. Imported when a call first needs it."""

import sys
from functools import partial

from fusedformer.backends import tiled_loss
from fusedformer.backends.torch_products import add_product
from fusedformer.triton.activation import activation_backward, activation_forward
from fusedformer.triton.add_norm import add_norm_backward, add_norm_forward
from fusedformer.triton.attention import attention_backward, attention_forward
from fusedformer.triton.cross_entropy import cross_entropy
from fusedformer.triton.linear import feed_forward, hidden_backward, linear, products_backward, qkv
from fusedformer.triton.rotary import rotary
from fusedformer.triton.softmax import softmax_backward, softmax_forward

linear_cross_entropy = partial(tiled_loss.linear_cross_entropy, sys.modules[__name__])

__all__ = [
    "activation_backward",
    "activation_forward",
    "add_norm_backward",
    "add_norm_forward",
    "add_product",
    "attention_backward",
    "attention_forward",
    "cross_entropy",
    "feed_forward",
    "hidden_backward",
    "linear",
    "linear_cross_entropy",
    "products_backward",
    "qkv",
    "rotary",
    "softmax_backward",
    "softmax_forward",
]
