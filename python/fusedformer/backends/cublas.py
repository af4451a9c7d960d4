"""The CUDA backend with every product left to cuBLAS, and then one kernel for the activation."""

import sys
from functools import partial
from typing import Any

from fusedformer.backends import cuda, tiled_loss, torch_products

qkv = torch_products.qkv
products_backward = cuda.products_backward_on_cublas
linear = partial(torch_products.linear, cuda)
linear_cross_entropy = partial(tiled_loss.linear_cross_entropy, sys.modules[__name__])
feed_forward = partial(torch_products.feed_forward, cuda)
hidden_backward = partial(
    torch_products.hidden_backward, torch_products.add_product, cuda.activation_backward
)


def __getattr__(name: str) -> Any:
    return getattr(cuda, name)
