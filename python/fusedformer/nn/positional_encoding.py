import torch
from torch import Tensor, nn

from fusedformer.layers.drop_in import leaf_for_fx
from fusedformer.ops.arguments import invalid


class PositionalEncoding(nn.Module):
    """Adds each position's vector to a (length, samples, d_model) input, or an unbatched one.

    The vectors are the sinusoids of "Attention Is All You Need", for any length, or with `learned`
    the rows of a trainable `weight` for the first `max_len` positions.
    """

    def __init__(
        self,
        d_model: int,
        max_len: int = 5000,
        dropout: float = 0.0,
        *,
        learned: bool = False,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model, self.batch_first = d_model, batch_first
        self.dropout = nn.Dropout(dropout)
        self.weight = (
            nn.Parameter(torch.empty(max_len, d_model, device=device, dtype=dtype))
            if learned
            else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.normal_(self.weight, std=0.02)

    def forward(self, x: Tensor, offset: int = 0) -> Tensor:
        """`offset` is the first token's position, for decoding a few tokens at a time."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._add(x, offset)
        return self._check_and_add(x, offset)

    @leaf_for_fx
    def _check_and_add(self, x: Tensor, offset: int) -> Tensor:
        name = "PositionalEncoding"
        if x.dim() not in (2, 3) or x.shape[-1] != self.d_model:
            raise invalid(name, "x", f"have 2 or 3 dimensions and width {self.d_model}", x)
        if offset < 0:
            raise invalid(name, "offset", "not be negative", offset)
        end = offset + x.shape[self._token_axis(x)]
        if self.weight is not None and end > len(self.weight):
            raise invalid(name, "offset + length", f"be at most max_len, {len(self.weight)}", end)
        return self._add(x, offset)

    def _token_axis(self, x: Tensor) -> int:
        return -3 if x.dim() == 3 and not self.batch_first else -2

    def _add(self, x: Tensor, offset: int) -> Tensor:
        axis = self._token_axis(x)
        if self.weight is None:
            vectors = self._sinusoids(offset, offset + x.shape[axis], x.device).to(x.dtype)
        else:
            vectors = self.weight.narrow(0, offset, x.shape[axis])
        return self.dropout(x + (vectors[:, None] if axis == -3 else vectors))

    def _sinusoids(self, begin: int, end: int, device: torch.device) -> Tensor:
        # Computed at each call: a stored table would be rounded by .half() and lost by .to_empty().
        # Float32 angles would be off by 1e-3 at position 10,000, but MPS has nothing wider.
        dtype = torch.float32 if device.type == "mps" else torch.float64
        exponents = torch.arange(0, self.d_model, 2, device=device, dtype=dtype) / self.d_model
        angles = torch.arange(begin, end, device=device, dtype=dtype)[:, None] * 10000**-exponents
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, : self.d_model]
