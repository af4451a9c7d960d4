"""A model with a projection onto its vocabulary, when it is called with labels."""

import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.layers import binding
from fusedformer.layers.activations import activation_name
from fusedformer.layers.inspection import global_observer, is_observed
from fusedformer.layers.packing import can_pack
from fusedformer.layers.provenance import foreign_code, is_library_function
from fusedformer.models.families import BY_MODULE
from fusedformer.models.fused_module import Call, FusedModule
from fusedformer.models.logits import Logits, LossHead, standing_in_for
from fusedformer.models.needed_tokens import NeededTokens, call_needing
from fusedformer.models.stack import FusedStack
from fusedformer.ops import tracing

_NAMES = re.compile(r"\w+(ForMaskedLM|ForCausalLM|LMHeadModel|ForConditionalGeneration)")
_LOSSES = "transformers.loss.loss_utils"
_IGNORED = -100


def is_language_model(module: nn.Module) -> bool:
    cls = type(module)
    return cls.__module__ in BY_MODULE and bool(_NAMES.fullmatch(cls.__name__))


class FusedLanguageModel(FusedModule):
    skip_logits = False
    config: Any
    get_output_embeddings: Any
    loss_function: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().forward, *args, **kwargs)
        call = dict(zip(self._positional, args, strict=False)) | kwargs
        if call.get("labels") is None or self.replaced_code():
            return run()
        skips = self.skip_logits and self.training
        if tracing.active() or global_observer() or not self._has_own_loss():
            return _with_logits(run(), None) if skips else run()
        stack = self._stack_of_labels(call) if skips else None
        has_few_labels = self.original.__name__.endswith("MaskedLM")
        with standing_in_for(LossHead(self.get_output_embeddings(), not skips, has_few_labels)):
            out = call_needing(stack, NeededTokens.REAL, run)
        if skips:
            return _with_logits(out, None)
        return _with_logits(out, out[1].computed()) if type(out[1]) is Logits else out

    def _has_own_loss(self) -> bool:
        """Whether the libraries' code alone sees the logits on their way to the loss."""
        name = getattr(self, "loss_type", None)
        losses = sys.modules[_LOSSES]
        functions = (
            losses.LOSS_MAPPING.get(name, losses.ForCausalLMLoss),
            losses.fixed_cross_entropy,
            getattr(type(self).loss_function, "fget", None),
        )
        named = getattr(sys.modules[self.family.module], "CrossEntropyLoss", nn.CrossEntropyLoss)
        return (
            "_loss_function" not in vars(self)
            and all(map(is_library_function, functions))
            and named is nn.CrossEntropyLoss is type(_PLAIN_LOSS)
            and foreign_code(_PLAIN_LOSS) is None
            and not any(
                is_observed(x) for x in _around_stacks(self) if not isinstance(x, FusedStack)
            )
        )

    def _stack_of_labels(self, call: Call) -> FusedStack | None:
        """The only stack, if the loss reads none of its padding."""
        labels, mask, parts = call["labels"], call.get("attention_mask"), [*_around_stacks(self)]
        stacks = [x for x in parts if isinstance(x, FusedStack)]
        if (
            len(stacks) != 1
            or self.config.is_encoder_decoder
            or is_observed(stacks[0])
            or not (type(labels) is type(mask) is Tensor and labels.shape == mask.shape)
            or labels.dim() != 2
            or not can_pack(mask)
            or not call.keys().isdisjoint(("ignore_index", "logits_to_keep", "shift_labels"))
            or not all(map(self._mixes_no_tokens, parts))
        ):
            return None
        # A causal loss reads the position before a label, and a masked one its own.
        labelled = labels.to(mask.device) != _IGNORED
        is_read = labelled | torch.nn.functional.pad(labelled[:, 1:], (0, 1))
        return None if (is_read & (mask == 0)).any() else stacks[0]

    def _mixes_no_tokens(self, part: nn.Module) -> bool:
        return (
            type(part).__module__ == self.family.module
            or type(part) is nn.CrossEntropyLoss
            or binding.is_tokenwise(part)
            or activation_name(part) is not None
        )


_PLAIN_LOSS = nn.CrossEntropyLoss()


def _around_stacks(module: nn.Module) -> Iterator[nn.Module]:
    """A module's descendants, down to its stacks and no further."""
    for child in module.children():
        if type(child) is not nn.ModuleList:
            yield child
        if not isinstance(child, FusedStack):
            yield from _around_stacks(child)


def _with_logits(out: Any, logits: Tensor | None) -> Any:
    """The output of a call with labels, which starts with the loss and the logits."""
    if isinstance(out, tuple):
        return out[0], logits, *out[2:]
    return type(out)(**{**out, "logits": logits})
