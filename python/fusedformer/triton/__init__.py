"""The Triton backend: kernels and their launchers. Imported when a call first needs it."""

from fusedformer.triton.activation import activation_backward, activation_forward
from fusedformer.triton.add_norm import add_norm_backward, add_norm_forward
from fusedformer.triton.attention import attention_backward, attention_forward
from fusedformer.triton.linear import feed_forward, hidden_backward, linear, products_backward, qkv
from fusedformer.triton.rotary import rotary
from fusedformer.triton.softmax import softmax_backward, softmax_forward

__all__ = [
    "activation_backward",
    "activation_forward",
    "add_norm_backward",
    "add_norm_forward",
    "attention_backward",
    "attention_forward",
    "feed_forward",
    "hidden_backward",
    "linear",
    "products_backward",
    "qkv",
    "rotary",
    "softmax_backward",
    "softmax_forward",
]
