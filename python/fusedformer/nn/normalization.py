import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fusedformer.layers.drop_in import DropIn, instead_of, leaf_for_fx
from fusedformer.layers.norms import small_layer_norm
from fusedformer.ops import tracing
from fusedformer.ops.add_norm import add_layer_norm
from fusedformer.ops.arguments import invalid

fx.wrap("add_layer_norm")


class LayerNorm(DropIn, nn.LayerNorm):
    """A drop-in for `torch.nn.LayerNorm`."""

    stock = nn.LayerNorm

    def forward(self, input: Tensor) -> Tensor:
        out = None
        if type(input) is Tensor and tracing.active() is None:
            weight = self._parameters.get("weight")
            if weight is not None and weight.dtype is input.dtype:
                out = small_layer_norm(self, nn.LayerNorm, input)
        return self._fused(input) if out is None else out

    @instead_of(stock)
    def _fused(self, input: Tensor) -> Tensor:
        shape, weight, bias = self.normalized_shape, self.weight, self.bias
        if input.shape[-len(shape) :] != shape:
            raise invalid("LayerNorm", "input", f"end in the shape {shape}", input)
        if len(shape) == 1:
            return add_layer_norm(input, None, weight, bias, self.eps)
        flat = [None if parameter is None else parameter.flatten() for parameter in (weight, bias)]
        out = add_layer_norm(input.flatten(-len(shape)), None, flat[0], flat[1], self.eps)
        return out.view(input.shape)


class AddLayerNorm(nn.LayerNorm):
    """`LayerNorm(dropout(x) + residual)` over the last axis. Its `state_dict` is a LayerNorm's."""

    def __init__(
        self,
        width: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(width, eps, elementwise_affine, bias, device, dtype)
        self.dropout = dropout

    def forward(
        self, input: Tensor, residual: Tensor | None = None, return_sum: bool = False
    ) -> Tensor:
        """With `return_sum`, returns the result and the sum."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            assert not return_sum, "TorchScript cannot return the sum"
            x = F.dropout(input, self.dropout, self.training)
            x = x if residual is None else x + residual
            return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
        return self._fused(input, residual, return_sum)

    @leaf_for_fx
    def _fused(self, input: Tensor, residual: Tensor | None, return_sum: bool) -> Tensor:
        dropout_p = self.dropout if self.training else 0.0
        return add_layer_norm(
            input,
            residual,
            self.weight,
            self.bias,
            self.eps,
            dropout_p=dropout_p,
            return_sum=return_sum,
        )
