"""Fusing one instance by giving it a subclass of its own class.

Unlike a replaced `forward` attribute, this holds no reference to the instance. So copies and
DataParallel replicas use their own weights, `del model` frees memory at once, and transformers'
gradient checkpointing wraps the new forward as it did the old one.
"""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

from fusedformer.models.families import BY_MODULE
from fusedformer.models.family import Family

Call = dict[str, Any]

_classes: dict[tuple[type, type], type] = {}


class FusedModule(nn.Module):
    """The base of the classes that are mixed in front of a model's own."""

    _mixin: ClassVar[type]
    original: ClassVar[type]
    _positional: ClassVar[tuple[str, ...]]
    # Where the original class belongs to a family.
    family: ClassVar[Family]
    _description: Any
    # A method that users call. Trainer, `generate` and others choose arguments by its signature.
    _public_method: ClassVar[str | None] = None

    @classmethod
    def apply_to(cls, module: nn.Module) -> None:
        module.__class__ = _mixed(cls, type(module))

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """The arguments of a call of `forward`."""
        call = dict(zip(self._positional, args, strict=False), **kwargs)
        if len(call) != len(args) + len(kwargs):
            raise TypeError(f"{type(self).__name__}.forward got too many or repeated arguments")
        return call

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The mixed class has no importable name, so it is pickled as its ingredients.
        return _blank, (self._mixin, self.original), self.__getstate__()


def _mixed(mixin: type[FusedModule], original: Any) -> type:
    if (mixin, original) not in _classes:
        parameters = list(inspect.signature(original.forward).parameters.values())[1:]
        attributes = {
            "_mixin": mixin,
            "original": original,
            "_positional": tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD),
            # The same names, by which checkpoints, device maps and FSDP policies know a class.
            "__module__": original.__module__,
            "__doc__": original.__doc__,
        }
        if (family := BY_MODULE.get(original.__module__)) is not None:
            attributes |= {"family": family, "_description": family.classes.get(original.__name__)}
        if (name := mixin._public_method) is not None:
            attributes[name] = _disguised(getattr(mixin, name), getattr(original, name))
        _classes[mixin, original] = type(original.__name__, (mixin, original), attributes)
    return _classes[mixin, original]


def _disguised(method: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs)

    vars(call)["__signature__"] = inspect.signature(original)
    call.__name__, call.__doc__ = original.__name__, original.__doc__
    return call


def _blank(mixin: type[FusedModule], original: type, *_: str) -> Any:
    """Some pickles also name the family, which the class implies."""
    return object.__new__(_mixed(mixin, original))
