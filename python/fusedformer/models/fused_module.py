"""Fusing one instance by giving it a subclass of its own class.

Unlike a replaced `forward` attribute, this holds no reference to the instance. So copies and
DataParallel replicas use their own weights, `del model` frees memory at once, and transformers'
gradient checkpointing wraps the new forward as it did the old one.
"""

import copyreg
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from torch import nn

from fusedformer.backends.compiling import constant_when_compiling
from fusedformer.layers.drop_in import twin_of
from fusedformer.layers.inference_only import MayBeQuantized
from fusedformer.layers.provenance import foreign_code_behind
from fusedformer.models.families import BY_MODULE
from fusedformer.models.families.schema import Family

Call = dict[str, Any]


class Fused:
    """The base of the classes that are mixed in front of a module's or a pipeline's own."""

    _mixin: ClassVar[type]
    original: ClassVar[Any]
    # Where the original class belongs to a family.
    family: ClassVar[Family]
    _description: Any
    # The original's methods that the mixin replaces or wraps.
    _methods: ClassVar[tuple[str, ...]] = ("forward",)
    # The mixed class compares equal to the original, for tools that look a module's class up.
    _equals_original: ClassVar[bool] = False

    @classmethod
    def apply_to(cls, module: Any) -> None:
        module.__class__ = _mixed(cls, type(module))

    def replaced_code(self, entries: tuple[str, ...] = ("forward",)) -> str | None:
        """Says what is not the library's own in the original's code, if anything."""
        foreign = foreign_code_behind(self, self.original, entries)
        return foreign and f"{foreign} is replaced"

    @property
    def _positional(self) -> tuple[str, ...]:
        return _positional_names(self.original)

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """The arguments of a call of `forward`, which must be the library's own."""
        call = dict(zip(self._positional, args, strict=False), **kwargs)
        if len(call) != len(args) + len(kwargs):
            raise TypeError(f"{type(self).__name__}.forward got too many or repeated arguments")
        return call

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The mixed class has no importable name, so it is pickled as its ingredients.
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _blank, (self._mixin, self.original), state


class FusedModule(Fused, MayBeQuantized):
    pass


class FusedAlone(FusedModule):
    """A module outside the families, which tools must go on taking for what it was."""

    _equals_original = True

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot call the kernels, so it gets the original, with the same weights."""
        return twin_of(self, self.original)


@constant_when_compiling
def _positional_names(cls: Any) -> tuple[str, ...]:
    return _read_positional_names(cls.forward)


@cache
def _read_positional_names(method: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def _mixed(mixin: Any, original: Any) -> type:
    methods = tuple((x, getattr(original, x)) for x in mixin._methods if hasattr(original, x))
    return _mixed_for(mixin, original, methods)


@cache
def _mixed_for(mixin: Any, original: Any, methods: tuple[tuple[str, Any], ...]) -> type:
    attributes = {
        "_mixin": mixin,
        "original": original,
        # The same names, by which checkpoints, device maps and FSDP policies know a class.
        "__module__": original.__module__,
        "__doc__": original.__doc__,
        **{name: _entry_point(mixin, name, method) for name, method in methods},
    }
    if (family := BY_MODULE.get(original.__module__)) is not None:
        attributes |= {"family": family, "_description": family.classes.get(original.__name__)}
    metaclass: Any = type(original)
    return _picklable(metaclass, mixin._equals_original)(
        original.__name__, (mixin, original), attributes
    )


def _entry_point(mixin: Any, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """The mixin's method with the original's signature, by which Trainer and `generate` choose
    their arguments."""
    fused = getattr(mixin, name)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A wrapper, such as accelerate's, may still hold this method after `unfuse`.
        method = fused if isinstance(self, mixin) else getattr(type(self), name)
        return method(self, *args, **kwargs)

    vars(call)["__signature__"] = inspect.signature(original)
    call.__name__, call.__doc__ = name, original.__doc__
    if mixin._equals_original:  # torch.fx reads a root's parameters from its code
        vars(call)["__wrapped__"] = original
    return call


@cache
def _picklable(metaclass: type, equals_original: bool) -> type:
    """A metaclass for mixed classes. Pickle would look them up by name, and find the original."""
    methods = {"__eq__": _is_same_class, "__hash__": _class_hash} if equals_original else {}
    derived = type(f"Fused{metaclass.__name__.title()}", (metaclass,), methods)
    copyreg.pickle(derived, _reduce_class)
    return derived


def unfused_class(cls: Any) -> Any:
    """A class that is derived from a mixed one, as FSDP's are, stands for itself."""
    return cls.original if "_mixin" in vars(cls) else cls


def _is_same_class(cls: type, other: Any) -> bool:
    return isinstance(other, type) and unfused_class(cls) is unfused_class(other)


def _class_hash(cls: type) -> int:
    return type.__hash__(vars(cls).get("original", cls))


def _reduce_class(cls: Any) -> Any:
    return (_mixed, (cls._mixin, cls.original)) if "original" in vars(cls) else cls.__qualname__


def _blank(mixin: type[Fused], original: type, *_: str) -> Any:
    """Some pickles also name the family, which the class implies."""
    return object.__new__(_mixed(mixin, original))
