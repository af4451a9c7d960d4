import torch
from torch import Tensor, fx, nn

from fusedformer.layers import binding, description
from fusedformer.layers.drop_in import leaf_for_fx
from fusedformer.layers.inspection import global_observer
from fusedformer.layers.memo import remembered
from fusedformer.layers.steps import STEPS
from fusedformer.ops.arguments import activation_code
from fusedformer.reference.activation import ACTIVATIONS


class FeedForward(nn.Module):
    """`linear2(dropout(activation(linear1(x))))`. `gated` multiplies the activation by `up(x)`."""

    def __init__(
        self,
        d_model: int,
        dim_feedforward: int | None = None,
        dropout: float = 0.0,
        activation: str = "gelu",
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gated: bool = False,
    ) -> None:
        super().__init__()
        activation_code("FeedForward", activation)
        hidden = 4 * d_model if dim_feedforward is None else dim_feedforward
        self.activation = activation
        self.linear1 = nn.Linear(d_model, hidden, bias, device, dtype)
        self.up = nn.Linear(d_model, hidden, False, device, dtype) if gated else None
        self.dropout = nn.Dropout(dropout)
        self.linear2 = nn.Linear(hidden, d_model, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._by_modules(x, self._activate(self.linear1(x)))
        return self._fused(x)

    def __prepare_scriptable__(self) -> nn.Module:
        self._activate = ACTIVATIONS[self.activation]
        return self

    def _by_modules(self, x: Tensor, hidden: Tensor) -> Tensor:
        if self.up is not None:
            hidden = hidden * self.up(x)
        return self.linear2(self.dropout(hidden))

    @leaf_for_fx
    def _fused(self, x: Tensor) -> Tensor:
        if global_observer() or isinstance(x, fx.Proxy):
            return self._by_modules(x, ACTIVATIONS[self.activation](self.linear1(x)))
        return STEPS.feed_forward(x, remembered(self, FeedForward.describe))

    def describe(self) -> description.FeedForward:
        up = None if self.up is None else binding.projection(self.up)
        expand, contract = binding.projection(self.linear1), binding.projection(self.linear2)
        dropout = binding.dropout(self.dropout)
        return description.FeedForward(expand, self.activation, dropout, contract, up)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
