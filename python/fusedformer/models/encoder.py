"""Skipping padding around a Hugging Face encoder's own loop over its layers."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.models.fused_module import FusedModule
from fusedformer.models.layer import FusedLayer, PaddingPlan, requests, takes_packed_tokens
from fusedformer.nn.inspection import is_observed
from fusedformer.nn.packing import Packing, can_pack, read_if


class FusedEncoder(FusedModule):
    config: Any
    skip_padding: bool | None = None

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        *args: Any,
        fusedformer_pooled: bool = False,
        **kwargs: Any,
    ) -> Any:
        """`fusedformer_pooled` is a task head's word that it reads only each first token."""
        run = super().forward
        x, mask = hidden_states, attention_mask
        pooled = fusedformer_pooled and self.skip_padding is not False
        zeroes = self.skip_padding is True and mask is not None
        if not (pooled or zeroes) or not _is_token_mask(mask, x):
            return run(x, mask, *args, **kwargs)

        layers = list(self.family.encoder.find(self)["layers"])
        whole_stack = self.packing_obstacle(args, kwargs) is None
        packing = None
        if can_pack(x) and (whole_stack or zeroes):
            real = _real_tokens(mask, x)
            packing = None if real is None else Packing(real, x.device, keep_first=True)
        if whole_stack and packing is not None:
            pooled = pooled and layers.count(layers[-1]) == 1  # a shared layer also runs earlier
            plan = PaddingPlan(packing, pooled_layer=layers[-1] if pooled else None)
            out = run(packing.pack(x), None, *args, fusedformer_plan=plan, **kwargs)
            last = out.last_hidden_state
            out.last_hidden_state = last.transpose(0, 1) if pooled else packing.unpack(last)
            return out
        if not zeroes:
            return run(x, mask, *args, **kwargs)

        # Something sees the layers' outputs, so those keep their shape, with zeros for padding.
        dropped = ~_visible(mask).any(1).any(1).expand(x.shape[:2])[..., None]
        dropped = dropped & (torch.arange(x.shape[1], device=x.device) > 0)[:, None]
        if all(isinstance(layer, FusedLayer) for layer in layers):
            kwargs["fusedformer_plan"] = PaddingPlan(packing, dropped)
        out = run(x.masked_fill(dropped, 0), mask, *args, **kwargs)
        out.last_hidden_state = out.last_hidden_state.masked_fill(dropped, 0)
        return out

    def packing_obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why the tokens cannot stay packed from the first layer to the last, if they cannot."""
        if requests(self.config, kwargs, "output_hidden_states"):
            return "hidden states are returned"
        layers = self.family.encoder.find(self)["layers"]
        for index, layer in enumerate(layers):
            parts = self.family.layer.find(layer)
            if not isinstance(layer, FusedLayer) or layer.obstacle(parts, args, kwargs) is not None:
                return f"layer {index} is not fully fused"
            if is_observed(layer) or not takes_packed_tokens(parts):
                return f"layer {index} has a hook or an unknown module"
        return None if len(layers) else "there are no layers"


def _is_token_mask(mask: Any, x: Tensor) -> bool:
    """Whether `mask` is none, or the usual (samples, heads, queries, keys) over x's own tokens."""
    if mask is None:
        return True
    return (
        isinstance(mask, Tensor)
        and mask.dim() == 4
        and (mask.shape[0] == 1 or mask.shape[0] == x.shape[0])
        and mask.shape[3] == x.shape[1]
        and (mask.dtype == torch.bool or mask.is_floating_point())
    )


def _visible(mask: Tensor) -> Tensor:
    # For eager attention, transformers marks padding with the lowest finite value.
    return mask if mask.dtype == torch.bool else ~(mask <= torch.finfo(mask.dtype).min)


def _real_tokens(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """(samples, length) on the host, or None if the mask does more than hide padding."""
    if mask is None:
        return torch.ones(x.shape[:2], dtype=torch.bool, device="cpu")
    if mask.requires_grad:
        return None
    first = mask[:, :1, :1]
    real = _visible(first)
    if mask.stride(2) == 0:
        mask = mask[:, :, :1]
    pure = (mask == first).all()
    if mask.dtype != torch.bool:
        # A finite mask over every key of a sample does not hide them: the kernel must add it.
        pure &= (real == (first == 0)).all() & real.any(-1).all()
    return read_if(real[:, 0, 0].expand(x.shape[:2]), pure)
