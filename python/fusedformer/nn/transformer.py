"""Drop-ins for torch's stacks of Transformer layers."""

from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.layers import binding
from fusedformer.layers.chain import Chain
from fusedformer.layers.context import Context
from fusedformer.layers.description import OpaqueAttention, takes_packed_tokens
from fusedformer.layers.drop_in import DropIn, instead_of
from fusedformer.layers.inspection import can_be_skipped, is_observed
from fusedformer.layers.memo import remembered
from fusedformer.layers.packing import Packing, can_pack, read_flags
from fusedformer.layers.provenance import foreign_code
from fusedformer.layers.steps import STEPS
from fusedformer.nn.attention import MultiheadAttention
from fusedformer.nn.transformer_layers import (
    Masks,
    TransformerDecoderLayer,
    TransformerEncoderLayer,
)

# Added to a score, this leaves a weight of exactly zero.
_HIDES_A_KEY = -1e4


def _adopt(module: nn.Module) -> None:
    """Turns the stock Transformer modules that a torch constructor built into ours."""
    for part in module.modules():
        if type(part) in DROP_INS:
            part.__class__ = DROP_INS[type(part)]


class _Layers(NamedTuple):
    are_ours: bool = False
    # Only our own code sees the masks and flags that they are given.
    hide_masks: bool = False
    take_packed_tokens: bool = False
    # All of them, if none has to be called.
    chain: Chain | None = None


def _inspect(stack: Any, cls: Any) -> _Layers:
    modules = list(stack.layers)
    if not modules or not all(isinstance(module, cls) for module in modules):
        return _Layers()
    described = {module: module.describe() for module in dict.fromkeys(modules)}
    hide_masks = not any(
        foreign_code(module) or isinstance(layer.sublayers[0].body, OpaqueAttention)
        for module, layer in described.items()
    )
    take_packed = hide_masks and all(
        not is_observed(module) and takes_packed_tokens(layer)
        for module, layer in described.items()
    )
    if not hide_masks or torch.compiler.is_compiling() or not all(map(can_be_skipped, described)):
        return _Layers(True, hide_masks, take_packed)
    attentions = (
        x for module in described for x in module.children() if isinstance(x, MultiheadAttention)
    )
    are_alike = len({(x.batch_first, x.num_heads) for x in attentions}) == 1
    return _Layers(
        True, True, take_packed, Chain([described[x] for x in modules]) if are_alike else None
    )


def _finish(x: Tensor, norm: nn.Module | None) -> Tensor:
    return x if norm is None else STEPS.add_norm(x, None, 0.0, binding.norm(norm))


class TransformerEncoder(DropIn, nn.TransformerEncoder):
    """A drop-in for `torch.nn.TransformerEncoder`.

    Where torch's inference fast path would skip padding and leave zeros there, so does this. Set
    `skip_padding` to True or False to do so always or never.
    """

    stock = nn.TransformerEncoder
    skip_padding: bool | None = None

    @wraps(nn.TransformerEncoder.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _adopt(self.layers)

    @instead_of(stock)
    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        layers: Any = self.layers
        padding = src_key_padding_mask
        found = remembered(self, _inspect, TransformerEncoderLayer)
        if not (found.hide_masks if self.skip_padding is None else found.are_ours):
            return super().forward(src, mask, padding, is_causal)
        x, dropped = src, None
        if padding is not None and self._may_skip(src, mask, padding):
            dropped, is_pure = self._read_padding(padding)
            real = read_flags(~dropped, is_pure) if can_pack(src) else None
            if not self.skip_padding and (real is None or (real[:, 1:] > real[:, :-1]).any()):
                dropped = None  # torch skips only padding that is on the right
            elif real is not None:
                if mask is None and not is_causal and found.take_packed_tokens:
                    packed = self._run_packed(src, Packing(real, src.device), found.chain)
                    return _finish(packed, self.norm)
                padding = dropped
        # The kernel skips masked tiles by itself, so a causal mask need not be detected.
        if found.chain is not None:
            x = layers[0].run(found.chain, x, None, Masks(mask, padding, bool(is_causal)))
        for layer in layers if found.chain is None else ():
            x = layer(x, src_mask=mask, is_causal=bool(is_causal), src_key_padding_mask=padding)
        if dropped is not None:
            x = x.masked_fill(self._swap_if_sequence_first(dropped[..., None]), 0)
        return _finish(x, self.norm)

    def _read_padding(self, padding: Tensor) -> tuple[Tensor, Tensor | None]:
        """Which tokens are padding, and whether the mask says nothing else."""
        if padding.dtype == torch.bool:
            return padding, None
        dropped, is_zero = padding <= _HIDES_A_KEY, padding == 0
        if self.skip_padding or padding.numel() == 0:
            return dropped, (dropped | is_zero).all()
        # To torch's fast path any value but zero is padding. A mask of several is taken for a bias.
        has_one_value = ((padding == padding.min()) | (padding == padding.max())).all()
        return ~is_zero, (dropped | is_zero).all() | (has_one_value & is_zero.any())

    def _may_skip(self, src: Tensor, mask: Tensor | None, padding: Tensor) -> bool:
        if src.dim() != 3 or padding.shape != self._swap_if_sequence_first(src).shape[:2]:
            return False
        if self.skip_padding is not None:
            return self.skip_padding
        first = self.layers[0]
        trains = torch.is_grad_enabled() and any(
            x.requires_grad for x in (src, *first.parameters())
        )
        return (
            self.use_nested_tensor
            and mask is None
            and torch.backends.mha.get_fastpath_enabled()
            and not (first.training or trains or torch.is_autocast_enabled())
        )

    def _swap_if_sequence_first(self, x: Tensor) -> Tensor:
        attention: Any = self.layers[0].self_attn
        return x if attention.batch_first else x.transpose(0, 1)

    def _run_packed(self, src: Tensor, packing: Packing, chain: Chain | None) -> Tensor:
        x = packing.pack(self._swap_if_sequence_first(src))
        if chain is not None:
            x = chain.run(x, Context(packing=packing, packs_attention=True))
        for layer in self.layers if chain is None else ():
            x = layer(x, packing=packing)
        return self._swap_if_sequence_first(packing.unpack(x)).contiguous()


class TransformerDecoder(DropIn, nn.TransformerDecoder):
    """A drop-in for `torch.nn.TransformerDecoder`."""

    stock = nn.TransformerDecoder

    def __init__(
        self,
        decoder_layer: nn.TransformerDecoderLayer,
        num_layers: int,
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__(decoder_layer, num_layers, norm)
        _adopt(self.layers)
        if isinstance(getattr(decoder_layer, "activation", None), nn.Module):
            _restore_activation_modules(self)

    @instead_of(stock)
    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = {
            "tgt_mask": tgt_mask,
            "memory_mask": memory_mask,
            "tgt_key_padding_mask": tgt_key_padding_mask,
            "memory_key_padding_mask": memory_key_padding_mask,
        }
        found = remembered(self, _inspect, TransformerDecoderLayer)
        if not found.hide_masks:
            return super().forward(
                tgt, memory, **masks, tgt_is_causal=tgt_is_causal, memory_is_causal=memory_is_causal
            )
        if found.chain is not None:
            own = Masks(tgt_mask, tgt_key_padding_mask, bool(tgt_is_causal))
            cross = Masks(memory_mask, memory_key_padding_mask, memory_is_causal)
            first: Any = self.layers[0]
            return _finish(first.run(found.chain, tgt, memory, own, cross), self.norm)
        for layer in self.layers:
            tgt = layer(
                tgt,
                memory,
                **masks,
                tgt_is_causal=bool(tgt_is_causal),
                memory_is_causal=memory_is_causal,
            )
        return _finish(tgt, self.norm)


def _restore_activation_modules(decoder: nn.TransformerDecoder) -> None:
    """Cloning a stock decoder layer hides an activation module behind an attribute that is ReLU."""
    for layer in decoder.layers:
        if "activation" in layer._modules:
            vars(layer).pop("activation", None)


class Transformer(DropIn, nn.Transformer):
    """A drop-in for `torch.nn.Transformer`. A custom encoder or decoder is used as it is."""

    stock = nn.Transformer

    @wraps(nn.Transformer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = (*args, *kwargs.values())
        if not any(self.encoder is argument for argument in given):
            _adopt(self.encoder)
        if not any(self.decoder is argument for argument in given):
            _adopt(self.decoder)
            _restore_activation_modules(self.decoder)

    forward = instead_of(stock)(stock.forward)


DROP_INS: dict[type, type] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
    nn.TransformerEncoder: TransformerEncoder,
    nn.TransformerDecoder: TransformerDecoder,
}
