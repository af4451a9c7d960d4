import torch
from torch import Tensor, fx, nn

from fusedformer.nn.blocks import project
from fusedformer.nn.drop_in import leaf_for_fx
from fusedformer.nn.inspection import global_observer, is_plain
from fusedformer.ops.arguments import activation_code
from fusedformer.ops.feed_forward import feed_forward
from fusedformer.reference.activation import ACTIVATIONS

fx.wrap("feed_forward")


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
        expand, up, dropout, contract = self.linear1, self.up, self.dropout, self.linear2
        if global_observer():
            return self._by_modules(x, ACTIVATIONS[self.activation](expand(x)))
        if is_plain(dropout, nn.Dropout) and all(
            part is None or is_plain(part, nn.Linear) for part in (expand, up, contract)
        ):
            return feed_forward(
                x,
                expand.weight,
                expand.bias,
                contract.weight,
                contract.bias,
                self.activation,
                up=None if up is None else up.weight,
                dropout_p=dropout.p if dropout.training else 0.0,
            )
        hidden = project(x, expand, ACTIVATIONS[self.activation])
        return project(dropout(hidden if up is None else hidden * project(x, up)), contract)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
