"""Reading a batch's padding from the device once.

transformers asks the device whether there is any padding, and the encoder would then ask where it
is. So the model around the encoder reads the mask, and hands on what transformers would have made.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedformer.layers.inspection import is_observed
from fusedformer.models.families.paths import find
from fusedformer.models.fused_module import Call, FusedModule
from fusedformer.models.graphs.whole_model import replay_model
from fusedformer.models.padding import call_knowing, input_of, real_tokens, token_mask
from fusedformer.models.queries import bound_for


class FusedBaseModel(FusedModule):
    config: Any
    get_input_embeddings: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced_code():
            return super().forward(*args, **kwargs)
        call = self._by_name(args, kwargs)
        if call.get("attention_mask") is None:
            return self._run(call, None)
        mask = token_mask(call)
        is_usual = mask is not None and self._makes_the_usual_mask(call)
        if mask is None or (real := real_tokens(mask, len(mask)) if is_usual else None) is None:
            return super().forward(*args, **kwargs)
        if real.all():
            return self._run(call, None)
        samples, length = mask.shape
        visible = mask.to(input_of(call).device, torch.bool, non_blocking=True)[:, None, None]
        is_finite = self.config._attn_implementation == "eager"
        if is_finite:
            # `self.dtype` fails in a DataParallel replica, which has no parameters.
            dtype = self.get_input_embeddings().weight.dtype
            lowest = torch.finfo(dtype).min
            visible = torch.full_like(visible, lowest, dtype=dtype).masked_fill_(visible, 0)
        visible = visible.expand(samples, 1, length, length)
        # A finite mask over every key of a sample hides none of them.
        known = real if not is_finite or real.any(1).all() else None
        return call_knowing(visible, known, partial(self._run, call, visible))

    def _stack(self) -> Any:
        return find(self, self.family.bases[self.original.__name__])

    def _run(self, call: Call, mask: Tensor | None) -> Any:
        if (bound := bound_for(self, call)) is None:
            return super().forward(**call | {"attention_mask": mask})
        inputs = call["input_ids"], call.get("token_type_ids")
        replayed = replay_model(bound, *inputs) if mask is None else None
        return bound.output_class(*replayed or bound.run(*inputs, mask))

    def _makes_the_usual_mask(self, call: Call) -> bool:
        config = self.config
        implementation = config._attn_implementation
        return (
            (implementation == "sdpa" or (implementation == "eager" and self._has_float_table()))
            and not vars(config).get("is_decoder")
            and "is_causal" not in call
            and "is_causal" not in vars(config)
            # Without a mask, transformers would take these for several sequences in a row.
            and call.get("position_ids") is None
            and not is_observed(self._stack())
        )

    def _has_float_table(self) -> bool:
        return isinstance(getattr(self.get_input_embeddings(), "weight", None), Tensor)
