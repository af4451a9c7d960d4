import torch
from torch import Tensor, nn

from fusedformer.nn.blocks import project
from fusedformer.nn.inspection import is_plain
from fusedformer.ops.arguments import activation_code
from fusedformer.ops.feed_forward import feed_forward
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
        expand, up, dropout, contract = self.linear1, self.up, self.dropout, self.linear2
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
