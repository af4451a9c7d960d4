"""A stack with rotary positions, whose causal and sliding masks the kernels can do without."""

from typing import Any

import torch

from fusedformer.layers.context import Mask
from fusedformer.layers.packing import Packing
from fusedformer.models.attention import cache_of
from fusedformer.models.families import schema
from fusedformer.models.fused_module import Call
from fusedformer.models.layer import Plan
from fusedformer.models.padding import input_of, real_tokens, token_mask
from fusedformer.models.stack import BoundStack, FusedStack, has_attention_kernel
from fusedformer.reference.window import NO_WINDOW, Window


class FusedRotaryStack(FusedStack):
    _description: schema.RotaryStack

    def _can_pack_attention(
        self, call: Call, stack: BoundStack, plan: Plan, packing: Packing
    ) -> bool:
        if self._fills_cache(call):
            return False
        has_window = self._window(packing.length) != NO_WINDOW
        return not has_window or (plan.ends is not None and packing.keeps_distances())

    def _fills_cache(self, call: Call) -> bool:
        wanted = call.get("use_cache")
        wanted = getattr(self.config, "use_cache", False) if wanted is None else wanted
        return cache_of(call) is not None or bool(wanted and "use_cache" in self._positional)

    def _window(self, length: int) -> Window:
        """Unless it hides nothing from so few tokens."""
        window = self._description.window(self.config)
        return NO_WINDOW if window is None or window[0] >= length - 1 else window

    def _run_own_loop(self, call: Call, stack: BoundStack, plan: Plan) -> Any:
        masks = None if plan.ends is None else self._masks(call, stack, plan)
        if masks is None:
            return super()._run_own_loop(call, stack, plan)
        full, sliding = (torch.empty(index, 0, 0, 0, device="cpu") for index in range(2))
        given: Any = sliding
        if self._description.has_layer_types:
            given = {"full_attention": full, "sliding_attention": sliding}
        return super()._run_own_loop(
            call | {"attention_mask": given}, stack, plan._replace(masks=masks)
        )

    def _masks(self, call: Call, stack: BoundStack, plan: Plan) -> tuple[Mask, Mask] | None:
        """For the layers without a window and with one, or None if transformers builds them."""
        full = Mask(is_causal=stack.decodes)
        if plan.packs_attention and plan.packing is not None:
            return full, full._replace(window=self._window(plan.packing.max_q))
        x, cache = input_of(call), cache_of(call)
        window = NO_WINDOW if x is None or x.dim() < 2 else self._window(x.shape[1])
        if window == NO_WINDOW or not has_attention_kernel(x.device):
            return None
        if cache is not None and (type(cache).__name__ != "DynamicCache" or cache.get_seq_length()):
            return None
        if call.get("attention_mask") is None:
            # Positions that start again mark several sequences in a row.
            if call.get("position_ids") is not None and cache is None:
                return None
        elif (mask := token_mask(call)) is None or (real := real_tokens(mask, len(x))) is None:
            return None
        elif not real.all():
            # With the finite mask of eager attention, a query that sees no key sees them all.
            if self.config._attn_implementation != "sdpa":
                return None
            full = full._replace(bias=mask.to(x.device, torch.bool)[:, None, None])
        return full, full._replace(window=window)
