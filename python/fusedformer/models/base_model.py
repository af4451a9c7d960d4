"""Reading a batch's padding from the device once.

transformers asks the device whether there is any padding, and the encoder would then ask where it
is. So the model around the encoder reads the mask, and hands on what transformers would have made.
"""

from typing import Any

import torch
from torch import Tensor

from fusedformer.models.fused_module import Call, FusedModule
from fusedformer.nn.inspection import is_observed
from fusedformer.nn.packing import can_pack

_ON_HOST = "_fusedformer_real_tokens"


class FusedBaseModel(FusedModule):
    config: Any
    get_input_embeddings: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced_code():
            return super().forward(*args, **kwargs)
        call = self._by_name(args, kwargs)
        mask = token_mask(call)
        if mask is None or not can_pack(mask) or not self._makes_the_usual_mask(call):
            return super().forward(*args, **kwargs)
        real = mask.cpu().bool()
        if real.all():
            return super().forward(**call | {"attention_mask": None})
        samples, length = mask.shape
        # `self.dtype` and `self.device` fail in a DataParallel replica, which has no parameters.
        like = self.get_input_embeddings().weight
        visible = mask.to(like.device, torch.bool, non_blocking=True)[:, None, None]
        is_finite = self.config._attn_implementation == "eager"
        if is_finite:
            lowest = torch.finfo(like.dtype).min
            visible = torch.full_like(visible, lowest, dtype=like.dtype).masked_fill_(visible, 0)
        visible = visible.expand(samples, 1, length, length)
        # A finite mask over every key of a sample hides none of them.
        if not is_finite or real.any(1).all():
            setattr(visible, _ON_HOST, real)
        return super().forward(**call | {"attention_mask": visible})

    def _makes_the_usual_mask(self, call: Call) -> bool:
        config = self.config
        return (
            config._attn_implementation in ("sdpa", "eager")
            and isinstance(getattr(self.get_input_embeddings(), "weight", None), Tensor)
            and not vars(config).get("is_decoder")
            and "is_causal" not in call
            and "is_causal" not in vars(config)
            # Without a mask, transformers would take these for several sequences in a row.
            and call.get("position_ids") is None
            and not is_observed(self.family.bases[self.original.__name__].find(self)["stack"])
        )


def input_of(call: Call) -> Any:
    ids = call.get("input_ids")
    return call.get("inputs_embeds") if ids is None else ids


def token_mask(call: Call) -> Tensor | None:
    """The call's mask, if it has one flag for each token of the input."""
    mask, ids, vectors = (call.get(x) for x in ("attention_mask", "input_ids", "inputs_embeds"))
    shape = ids.shape if ids is not None else None if vectors is None else vectors.shape[:-1]
    return mask if isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape == shape else None


def real_tokens_on_host(mask: Tensor) -> Tensor | None:
    """(samples, length), if this mask was made above."""
    return getattr(mask, _ON_HOST, None)
