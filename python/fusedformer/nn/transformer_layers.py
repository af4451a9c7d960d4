"""Drop-ins for torch's Transformer layers. Construction and parameters are torch's own."""

from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.layers import binding
from fusedformer.layers.chain import Chain
from fusedformer.layers.context import Context, Mask
from fusedformer.layers.description import FeedForward, Layer, Opaque, OpaqueAttention, Sublayer
from fusedformer.layers.drop_in import DropIn, instead_of
from fusedformer.layers.memo import remembered
from fusedformer.layers.packing import Packing
from fusedformer.nn.attention import MultiheadAttention

_ATTENTIONS = ("self_attn", "multihead_attn")


class Masks(NamedTuple):
    """One attention's, as torch's layers take them."""

    attn_mask: Tensor | None
    key_padding_mask: Tensor | None
    is_causal: bool


class TorchLayer(DropIn):
    norm_first: bool
    _attentions: int

    def _adopt_attention(self) -> None:
        for child in self.children():
            if type(child) is nn.MultiheadAttention:
                child.__class__ = MultiheadAttention

    def describe(self) -> Layer:
        parts: Any = self
        modules = [getattr(self, name) for name in _ATTENTIONS[: self._attentions]]
        bodies: list[Any] = [
            x.describe(index > 0) if type(x) is MultiheadAttention else None
            for index, x in enumerate(modules)
        ]
        if (
            any(body is None for body in bodies)
            or modules[0].batch_first != modules[-1].batch_first
        ):
            bodies = [OpaqueAttention(Opaque(x), index > 0) for index, x in enumerate(modules)]
        expand, contract = binding.projection(parts.linear1), binding.projection(parts.linear2)
        activation, dropout = binding.activation(parts.activation), binding.dropout(parts.dropout)
        bodies.append(FeedForward(expand, activation, dropout, contract))
        sublayers = []
        for number, body in enumerate(bodies, 1):
            norm = binding.norm(getattr(self, f"norm{number}"))
            norms = (norm, None) if self.norm_first else (None, norm)
            sublayers.append(
                Sublayer(body, binding.dropout(getattr(self, f"dropout{number}")), *norms)
            )
        return Layer(tuple(sublayers))

    def run(self, chain: Chain, x: Tensor, memory: Tensor | None, *masks: Masks) -> Tensor:
        """`chain` starts with this layer, and any others have attentions like its own."""
        if isinstance(chain.layers[0].sublayers[0].body, OpaqueAttention):
            found = [Mask(keywords=self._keywords(given, x.dtype)) for given in masks]
            return chain.run(x, Context(found[0], memory=memory, memory_mask=found[-1]))
        modules: list[Any] = [self._modules[name] for name in _ATTENTIONS[: self._attentions]]
        is_batched, batch_first = x.dim() == 3, modules[0].batch_first
        found = [
            Mask(*module.merged_mask(*given, module.sizes(x, source), x.dtype, is_batched))
            for module, source, given in zip(modules, (x, memory), masks, strict=False)
        ]
        if not is_batched:
            x, memory = x[None], None if memory is None else memory[None]
        context = Context(
            found[0],
            memory=memory,
            memory_mask=Mask() if memory is None else found[1],
            is_sequence_first=is_batched and not batch_first,
        )
        return chain.run(x, context) if is_batched else chain.run(x, context)[0]

    def _keywords(self, masks: Masks, dtype: torch.dtype) -> dict[str, Any]:
        return {"attn_mask": masks[0], "key_padding_mask": masks[1], "is_causal": masks[2]}


def _chain(layer: Any) -> Chain:
    return Chain([layer.describe()])


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


class TransformerEncoderLayer(TorchLayer, nn.TransformerEncoderLayer):
    """A drop-in for `torch.nn.TransformerEncoderLayer`."""

    stock = nn.TransformerEncoderLayer
    _attentions = 1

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
        chain = remembered(self, _chain)
        if packing is not None:
            return chain.run(src, Context(packing=packing, packs_attention=True))
        return self.run(chain, src, None, Masks(src_mask, src_key_padding_mask, is_causal))

    def _keywords(self, masks: Masks, dtype: torch.dtype) -> dict[str, Any]:
        """torch's encoder layer gives its attention float masks."""
        masks = Masks(_additive(masks[0], dtype), _additive(masks[1], dtype), masks[2])
        return super()._keywords(masks, dtype)


class TransformerDecoderLayer(TorchLayer, nn.TransformerDecoderLayer):
    """A drop-in for `torch.nn.TransformerDecoderLayer`."""

    stock = nn.TransformerDecoderLayer
    _attentions = 2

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
        own = Masks(tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = Masks(memory_mask, memory_key_padding_mask, memory_is_causal)
        return self.run(remembered(self, _chain), tgt, memory, own, cross)
