"""Drop-ins for torch's Transformer layers. Construction and parameters are torch's own."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.nn import blocks
from fusedformer.nn.attention import MultiheadAttention
from fusedformer.nn.drop_in import DropIn, instead_of
from fusedformer.nn.inspection import is_observed, is_plain, is_tokenwise
from fusedformer.nn.packing import Packing
from fusedformer.nn.provenance import foreign_code


class _FusedLayer(DropIn):
    norm_first: bool

    def _adopt_attention(self) -> None:
        for child in self.children():
            if type(child) is nn.MultiheadAttention:
                child.__class__ = MultiheadAttention

    def is_unobserved(self) -> bool:
        """Whether only our own code sees the masks and flags that this layer is given."""
        attentions = (x for name, x in self._modules.items() if name.endswith("attn"))
        return foreign_code(self) is None and all(
            is_plain(x, MultiheadAttention) for x in attentions
        )

    def _feed_forward(self, x: Tensor) -> Tensor:
        return blocks.feed_forward(x, self.linear1, self.activation, self.dropout, self.linear2)


def additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


def _attention(
    module: nn.Module,
    memory: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Callable[[Tensor], Tensor]:
    def attend(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        return module(
            x,
            source,
            source,
            attn_mask=mask,
            key_padding_mask=padding,
            need_weights=False,
            is_causal=is_causal,
        )[0]

    return attend


class TransformerEncoderLayer(_FusedLayer, nn.TransformerEncoderLayer):
    """A drop-in for `torch.nn.TransformerEncoderLayer`."""

    stock = nn.TransformerEncoderLayer

    @wraps(nn.TransformerEncoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adopt_attention()

    @instead_of(stock)
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        packing: Packing | None = None,
    ) -> Tensor:
        """`packing` is for `TransformerEncoder`, which passes it along with packed tokens."""
        attention: Any = self._modules["self_attn"]
        if not self.training and self._has_usual_attention():
            out = self._in_one_call(
                src, attention, src_mask, src_key_padding_mask, is_causal, packing
            )
            if out is not None:
                return out
        if packing is not None:
            return self._encode(src, lambda x: attention.attend_packed(x, packing))
        if not is_plain(attention, MultiheadAttention):  # it gets masks as torch's layer gives them
            src_mask, src_key_padding_mask = (
                additive(mask, src.dtype) for mask in (src_mask, src_key_padding_mask)
            )
        return self._encode(
            src, _attention(attention, None, src_mask, src_key_padding_mask, is_causal)
        )

    def _has_usual_attention(self) -> bool:
        attention: Any = self._modules["self_attn"]
        return (
            is_plain(attention, MultiheadAttention)
            and attention.bias_k is None
            and not attention.add_zero_attn
        )

    def _in_one_call(
        self,
        x: Tensor,
        attention: MultiheadAttention,
        attn_mask: Tensor | None,
        padding: Tensor | None,
        is_causal: bool,
        packing: Packing | None,
    ) -> Tensor | None:
        weight, parts = attention.in_proj_weight, self._modules
        if (
            weight is None
            or attention.training
            or x.dim() != 3
            or (torch.is_grad_enabled() and weight.requires_grad)
        ):
            return None
        swaps = packing is None and not attention.batch_first
        x = x.transpose(0, 1) if swaps else x
        samples, tokens, _ = x.shape
        mask, is_causal = attention.merged_mask(
            attn_mask, padding, is_causal, (samples, tokens, tokens), x.dtype
        )
        parameters = (
            weight,
            attention.in_proj_bias,
            None,
            None,
            None,
            None,
            *blocks.weights_and_biases(attention.out_proj),
        )
        tail = blocks.LayerTail(
            parts["dropout1"],
            parts["norm1"],
            parts["linear1"],
            self.activation,
            parts["dropout"],
            parts["linear2"],
            parts["dropout2"],
            parts["norm2"],
        )
        size = attention.head_dim
        out = blocks.whole_layer(
            x, parameters, tail, packing or mask, size, size**-0.5, is_causal, self.norm_first
        )
        return out.transpose(0, 1).contiguous() if swaps and out is not None else out

    def _encode(self, x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        return blocks.add_sublayers(
            x,
            [(attend, self.dropout1, self.norm1), (self._feed_forward, self.dropout2, self.norm2)],
            self.norm_first,
        )

    def takes_packed_tokens(self) -> bool:
        attention = self.self_attn
        return (
            not is_observed(self)
            and self._has_usual_attention()
            and is_tokenwise(self.activation)
            and all(part is attention or is_tokenwise(part) for part in self.children())
        )


class TransformerDecoderLayer(_FusedLayer, nn.TransformerDecoderLayer):
    """A drop-in for `torch.nn.TransformerDecoderLayer`."""

    stock = nn.TransformerDecoderLayer

    @wraps(nn.TransformerDecoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adopt_attention()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch's version replaces an activation that is a module by ReLU, in every copy.
        nn.Module.__setstate__(self, state)

    @instead_of(stock)
    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        attend = _attention(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        consult = _attention(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        return blocks.add_sublayers(
            tgt,
            [
                (attend, self.dropout1, self.norm1),
                (consult, self.dropout2, self.norm2),
                (self._feed_forward, self.dropout3, self.norm3),
            ],
            self.norm_first,
        )
