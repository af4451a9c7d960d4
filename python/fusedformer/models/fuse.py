"""`fuse` and `unfuse`."""

import inspect
import warnings
from typing import NamedTuple, TypeVar

from torch import nn

from fusedformer.models.encoder import FusedEncoder
from fusedformer.models.families import FAMILIES
from fusedformer.models.family import Family, Layout
from fusedformer.models.fused_module import FusedModule
from fusedformer.models.heads import FusedPoolingHead, FusedTokenHead
from fusedformer.models.layer import FusedLayer
from fusedformer.nn.transformer import DROP_INS, TransformerEncoder
from fusedformer.ops.arguments import invalid

Model = TypeVar("Model", bound=nn.Module)

# On a stock torch.nn module that `fuse` converted, as opposed to one built from ff.nn.
_CONVERTED = "_fusedformer_converted"


def fuse(model: Model, *, skip_padding: bool | None = None) -> Model:
    """Runs `model`'s Transformer layers on the fused kernels. Changes it in place and returns it.

    Parameters, their names and the `state_dict` stay as they are. By default, padding is skipped
    only where the caller cannot tell. `skip_padding=True` skips it everywhere and leaves zeros in
    the hidden states there; `False` never skips it.
    """
    if skip_padding is not None and not isinstance(skip_padding, bool):
        raise invalid("fuse", "skip_padding", "be True, False or None", skip_padding)
    unfuse(model)
    for module in model.modules():
        if type(module) in DROP_INS:
            module.__class__ = DROP_INS[type(module)]
            setattr(module, _CONVERTED, True)
        elif (match := fusable_as(module)) is not None and refusal(module, match) is None:
            match.mixin.apply_to(module, match.family)
        if isinstance(module, (FusedEncoder, TransformerEncoder)):
            module.skip_padding = skip_padding
    if not any(isinstance(module, (FusedModule, *DROP_INS.values())) for module in model.modules()):
        supported = ", ".join(family.name for family in FAMILIES)
        warnings.warn(
            f"fuse found nothing to fuse in {type(model).__name__}. It supports Hugging Face "
            f"{supported} and torch.nn's Transformer modules; ff.explain(model) tells more.",
            stacklevel=2,
        )
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, in place, and returns the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    stock = {ours: theirs for theirs, ours in DROP_INS.items()}
    for module in model.modules():
        cls, state = type(module), vars(module)
        if isinstance(module, (FusedEncoder, TransformerEncoder)):
            state.pop("skip_padding", None)
        # A class derived from ours since, as FSDP does, cannot be taken off again.
        if isinstance(module, FusedModule) and "original" in vars(cls):
            module.__class__ = module.original
        elif cls in stock and state.pop(_CONVERTED, False):
            module.__class__ = stock[cls]
    return model


class Match(NamedTuple):
    mixin: type[FusedModule]
    family: Family
    layout: Layout


def fusable_as(module: nn.Module) -> Match | None:
    """The fused forward that fits the module's class, or one of its bases."""
    for cls in type(module).__mro__:
        for family in FAMILIES:
            if cls.__module__ != family.module:
                continue
            for names, mixin, layout in (
                ([family.layer_class], FusedLayer, family.layer),
                ([family.encoder_class], FusedEncoder, family.encoder),
                ([family.token_head_class], FusedTokenHead, family.token_head),
                (family.pooling_head_classes, FusedPoolingHead, family.pooling_head),
            ):
                if cls.__name__ in names:
                    return Match(mixin, family, layout)
    return None


def refusal(module: nn.Module, match: Match) -> str | None:
    """Why a module of a known family cannot be fused, if it cannot."""
    cls, (mixin, family, layout) = type(module), match
    if cls.__module__.startswith("torch.distributed.fsdp"):
        return "it is sharded already: call fuse before fully_shard"
    if cls.__module__ != family.module:
        return f"its class, {cls.__module__}.{cls.__name__}, may compute something else"
    if "forward" in vars(module):
        return "its forward has been replaced"
    for name, part in layout.find(module).items():
        if part is None:
            return f"it has no {layout.parts[name]}"
    if mixin is FusedPoolingHead:  # which replaces no code
        return None
    for owner in (module, *layout.find_containers(module)):
        if type(owner).__module__ == family.module:
            unknown = (
                inspect.signature(type(owner).forward).parameters.keys() - family.known_parameters
            )
            if unknown:
                return f"{type(owner).__name__}.forward has the unknown parameter {min(unknown)!r}"
    return None
