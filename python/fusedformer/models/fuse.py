"""`fuse` and `unfuse`."""

import inspect
import sys
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.torch_version import TorchVersion

from fusedformer.layers.drop_in import DropIn
from fusedformer.layers.inference_only import first_int8_weight
from fusedformer.layers.inspection import output_collector
from fusedformer.layers.memo import forget
from fusedformer.layers.provenance import is_own_method
from fusedformer.models.base_model import FusedBaseModel
from fusedformer.models.coverage import parts_of_fused_layers
from fusedformer.models.disentangled import FusedDisentangledEncoder, FusedDisentangledModel
from fusedformer.models.embedding import FusedEmbedding, is_large_table
from fusedformer.models.encoder import FusedEncoder
from fusedformer.models.families import BY_MODULE, KNOWN_PARAMETERS, OLDEST_TRANSFORMERS, schema
from fusedformer.models.families.paths import find, first_missing
from fusedformer.models.families.schema import Encoder, Family, Layer, TokenHead
from fusedformer.models.fused_module import Fused, FusedAlone, FusedModule, unfused_class
from fusedformer.models.heads import FusedGenerator, FusedPoolingHead, FusedTokenHead
from fusedformer.models.interception import FusedCaller, calls_replaced_function
from fusedformer.models.language_model import FusedLanguageModel, is_language_model
from fusedformer.models.layer import FusedLayer
from fusedformer.models.leaves import leaf_mixin
from fusedformer.models.pipeline import FusedPipeline, discards_padding, is_pipeline
from fusedformer.models.rotary_stack import FusedRotaryStack
from fusedformer.models.sentence_encoder import FusedSentenceEncoder, library_name
from fusedformer.models.stack import FusedStack
from fusedformer.nn.transformer import DROP_INS, TransformerEncoder
from fusedformer.ops.arguments import invalid
from fusedformer.ops.int8_linear import refuse

# On a stock torch.nn module that `fuse` converted, as opposed to one built from ff.nn.
_CONVERTED = "_fusedformer_converted"

_MIXINS: dict[type, type[FusedModule]] = {
    schema.Layer: FusedLayer,
    schema.Stack: FusedStack,
    schema.RotaryStack: FusedRotaryStack,
    schema.Encoder: FusedEncoder,
    schema.DisentangledEncoder: FusedDisentangledEncoder,
    schema.DisentangledModel: FusedDisentangledModel,
    schema.TokenHead: FusedTokenHead,
    schema.PoolingHead: FusedPoolingHead,
    schema.Generator: FusedGenerator,
}


def fuse[Model](
    model: Model,
    *,
    skip_padding: bool | None = None,
    skip_logits: bool = False,
    cuda_graphs: bool = False,
) -> Model:
    """Runs a module, or a transformers pipeline, on the fused kernels. Changes it in place and
    returns it.

    A known family is fused layer by layer. In anything else the products, attention and norms are.
    Parameters, their names and the `state_dict` stay as they are. By default, padding is skipped
    only where the caller cannot tell. `skip_padding=True` skips it everywhere and leaves zeros in
    the hidden states there; `False` never skips it. With `skip_logits=True`, a language model in
    training that is given labels returns its loss and no logits. `cuda_graphs=True` replays a
    BERT-like encoder from CUDA graphs in inference, which is faster for small batches.
    """
    options = {"skip_padding": skip_padding, "skip_logits": skip_logits, "cuda_graphs": cuda_graphs}
    for name, value in options.items():
        if value is not None and not isinstance(value, bool):
            raise invalid("fuse", name, "be True, False or None", value)
    modules = list(module_of(model).modules())
    if (too_old := _outdated_transformers()) and any(map(_known_bases, modules)):
        warnings.warn(f"fuse leaves Hugging Face layers as they are: {too_old}.", stacklevel=2)
    for module in modules:
        _drop_idle_forward(module)
        forget(module)
    for module in modules:
        _fuse_by_description(module)
        if isinstance(module, (FusedStack, TransformerEncoder)):
            module.skip_padding = skip_padding
        if isinstance(module, FusedEncoder):
            module.cuda_graphs = bool(cuda_graphs)
    covered = parts_of_fused_layers(modules)
    for module in modules:
        if (
            not isinstance(module, (FusedModule, DropIn))
            and module not in covered
            and (mixin := _other_mixin(module))
        ):
            mixin.apply_to(module)
        if isinstance(module, FusedLanguageModel):
            module.skip_logits = bool(skip_logits)
    if skip_logits and not any(isinstance(x, FusedLanguageModel) for x in modules):
        warnings.warn(
            f"skip_logits does nothing: {type(model).__name__} has no language model of a known "
            "family. Its own code can call ff.linear_cross_entropy.",
            stacklevel=2,
        )
    if is_pipeline(model) and not isinstance(model, Fused) and discards_padding(model):
        FusedPipeline.apply_to(model)
    if not any(isinstance(x, (FusedModule, DropIn)) for x in modules):
        warnings.warn(
            f"fuse found nothing to fuse in {type(model).__name__}: it has no linear layer, norm "
            "or attention that the kernels know. ff.explain(model) tells more.",
            stacklevel=2,
        )
    return model


def module_of(model: Any) -> nn.Module:
    module = model.model if is_pipeline(model) else model
    if not isinstance(module, nn.Module):
        raise TypeError(
            "model must be a torch.nn.Module or a transformers pipeline of one, "
            f"but is a {type(module).__name__}"
        )
    return module


def _fuse_by_description(module: nn.Module) -> None:
    if type(module) in DROP_INS:
        module.__class__ = DROP_INS[type(module)]
        setattr(module, _CONVERTED, True)
    elif not isinstance(module, FusedModule):
        match = fusable_as(module)
        if match is not None and refusal(module, match) is None:
            _MIXINS[type(match.description)].apply_to(module)


def _other_mixin(module: nn.Module) -> type[FusedModule] | None:
    if _surrounds_fused_encoder(module):
        return FusedBaseModel
    if is_language_model(module) and "forward" not in vars(module):
        return None if _outdated_transformers() else FusedLanguageModel
    if library_name(type(module)) == "SentenceTransformer":
        has_stack = any(isinstance(part, FusedStack) for part in module.modules())
        return FusedSentenceEncoder if has_stack else None
    return mixin_for_one(module)


def mixin_for_one(module: nn.Module) -> type[FusedAlone] | None:
    """For a module that no family describes."""
    if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
        return None
    if is_large_table(module):
        return FusedEmbedding
    has_fused_layer = any(isinstance(x, (FusedLayer, DropIn)) for x in module.modules())
    return leaf_mixin(module) or (
        FusedCaller if not has_fused_layer and calls_replaced_function(module) else None
    )


def _drop_idle_forward(module: nn.Module) -> None:
    """Taking a wrapper off leaves the old `forward` on the instance, where it would hide ours."""
    if "forward" in vars(module) and is_own_method(module, "forward"):
        del vars(module)["forward"]


def _outdated_transformers() -> str | None:
    version = getattr(sys.modules.get("transformers"), "__version__", OLDEST_TRANSFORMERS)
    if TorchVersion(version) >= OLDEST_TRANSFORMERS:
        return None
    return f"it needs transformers {OLDEST_TRANSFORMERS} or later, and this is {version}"


def _surrounds_fused_encoder(module: nn.Module) -> bool:
    cls = type(module)
    family = BY_MODULE.get(cls.__module__)
    path = family.bases.get(cls.__name__) if family and "forward" not in vars(module) else None
    return path is not None and isinstance(find(module, path), FusedEncoder)


def unfuse[Model](model: Model) -> Model:
    """Undoes `fuse`, in place, and returns the model."""
    if first_int8_weight(module_of(model)) is not None:
        refuse("unfuse")
    stock = {ours: theirs for theirs, ours in DROP_INS.items()}
    for module in module_of(model).modules():
        cls, state = type(module), vars(module)
        _drop_idle_forward(module)
        forget(module)
        if isinstance(module, (FusedStack, TransformerEncoder)):
            state.pop("skip_padding", None)
        if isinstance(module, FusedEncoder):
            state.pop("cuda_graphs", None)
        if isinstance(module, FusedLanguageModel):
            state.pop("skip_logits", None)
        # A class derived from ours since, as FSDP does, cannot be taken off again.
        if isinstance(module, FusedModule):
            module.__class__ = unfused_class(cls)
        elif cls in stock and state.pop(_CONVERTED, False):
            module.__class__ = stock[cls]
    if isinstance(model, FusedPipeline):
        model.__class__ = unfused_class(type(model))
    return model


class Match(NamedTuple):
    family: Family
    description: Any


def _known_bases(module: nn.Module) -> list[tuple[Family, str]]:
    bases = type(module).__mro__
    return [(BY_MODULE[c.__module__], c.__name__) for c in bases if c.__module__ in BY_MODULE]


def fusable_as(module: nn.Module) -> Match | None:
    """The description of the module's class, or of one of its bases."""
    for family, name in _known_bases(module):
        if name in family.classes:
            return Match(family, family.classes[name])
    return None


def refusal(module: nn.Module, match: Match) -> str | None:
    """Why a module of a known family cannot be fused, if it cannot."""
    cls, (family, description) = type(module), match
    if too_old := _outdated_transformers():
        return too_old
    if cls.__module__.startswith("torch.distributed.fsdp"):
        return "it is sharded already: call fuse before fully_shard"
    if cls.__module__ != family.module:
        return f"its class, {cls.__module__}.{cls.__name__}, may compute something else"
    if "forward" in vars(module):
        return "its forward has been replaced"
    if output_collector() is None:
        return "this version of transformers collects its outputs in an unknown way"
    parts: list[Any] = [description]
    if isinstance(description, Layer):
        parts, cross = (
            [description.attention, description.feed_forward],
            description.cross_attention,
        )
        parts += [cross] if cross is not None and find(module, cross.module) is not None else []
    for part in parts:
        if missing := first_missing(module, part):
            return f"it has no {missing}"
    if not isinstance(description, (Layer, Encoder, TokenHead)):  # the others replace no code
        return None
    bypassed = [find(module, path) for part in parts for path in getattr(part, "bypassed", ())]
    for owner in (module, *bypassed):
        if type(owner).__module__ == family.module:
            unknown = (
                inspect.signature(type(owner).forward).parameters.keys()
                - KNOWN_PARAMETERS
                - set(family.parameters)
            )
            if unknown:
                return f"{type(owner).__name__}.forward has the unknown parameter {min(unknown)!r}"
    return None
