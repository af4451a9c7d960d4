"""`fuse` and `unfuse`."""

import inspect
import warnings
from typing import TypeVar

from torch import nn

from fusedformer.models.encoder import FusedEncoder
from fusedformer.models.families import FAMILIES
from fusedformer.models.family import Family, find
from fusedformer.models.fused_module import FusedModule
from fusedformer.models.heads import FusedTokenHead, announce_pooling, pooling_family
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
        elif pooling_family(module) is not None:
            module.register_forward_pre_hook(announce_pooling, with_kwargs=True)
        elif (match := fusable_as(module)) is not None and refusal(module, *match) is None:
            match[0].apply_to(module, match[1])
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
        for key, hook in list(module._forward_pre_hooks.items()):
            if hook is announce_pooling:
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    return model


def fusable_as(module: nn.Module) -> tuple[type[FusedModule], Family] | None:
    """The fused forward that fits the module's class or one of its bases, and its family."""
    for cls in type(module).__mro__:
        for family in FAMILIES:
            if cls.__module__ == family.module:
                mixins = {
                    family.layer: FusedLayer,
                    family.encoder: FusedEncoder,
                    family.token_head: FusedTokenHead,
                }
                if cls.__name__ in mixins:
                    return mixins[cls.__name__], family
    return None


def refusal(module: nn.Module, mixin: type[FusedModule], family: Family) -> str | None:
    """Why a module of a known family cannot be fused, if it cannot."""
    cls = type(module)
    if cls.__module__.startswith("torch.distributed.fsdp"):
        return "it is sharded already: call fuse before fully_shard"
    if cls.__module__ != family.module:
        return f"its class, {cls.__module__}.{cls.__name__}, may compute something else"
    if "forward" in vars(module):
        return "its forward has been replaced"
    containers, paths = {
        FusedLayer: (family.containers, family.layer_parts),
        FusedTokenHead: (family.token_head_containers, family.token_head_parts),
        FusedEncoder: ({}, (family.layers,)),
    }[mixin]
    for owner in (cls, *map(family.cls, containers.values())):
        unknown = inspect.signature(owner.forward).parameters.keys() - family.known_parameters  # type: ignore[attr-defined]
        if unknown:
            return f"{owner.__name__}.forward has the unknown parameter {min(unknown)!r}"
    missing = [path for path in paths if find(module, path) is None]
    return f"it has no {missing[0]}" if missing else None
