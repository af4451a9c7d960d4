"""The CUDA backend with every product left to cuBLAS, and then one kernel for the activation."""

from functools import partial
from typing import Any

from fusedformer.backends import cuda, torch_products

qkv = torch_products.qkv
linear = partial(torch_products.linear, cuda)
feed_forward = partial(torch_products.feed_forward, cuda)
hidden_backward = partial(
    torch_products.hidden_backward, torch_products.matmul, cuda.activation_backward
)


def __getattr__(name: str) -> Any:
    return getattr(cuda, name)
