"""Fusing one instance by giving it a subclass of its own class.

Unlike a replaced `forward` attribute, this holds no reference to the instance. So copies and
DataParallel replicas use their own weights, `del model` frees memory at once, and transformers'
gradient checkpointing wraps the new forward as it did the old one.
"""

from typing import Any, ClassVar

from torch import nn

from fusedformer.models.families import FAMILIES
from fusedformer.models.family import Family

_classes: dict[tuple[type, type, Family], type] = {}


class FusedModule(nn.Module):
    """The base of the classes that are mixed in front of a model's own."""

    family: ClassVar[Family]
    original: ClassVar[type]

    @classmethod
    def apply_to(cls, module: nn.Module, family: Family) -> None:
        module.__class__ = _mixed(cls, type(module), family)

    @classmethod
    def own_attributes(cls, original: Any) -> dict[str, Any]:
        """What the mixed class needs beyond what it inherits."""
        return {}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The mixed class has no importable name, so it is pickled as its ingredients.
        mixin = next(c for c in type(self).__mro__ if FusedModule in c.__bases__)
        return _blank, (mixin, self.original, self.family.name), self.__getstate__()


def _mixed(mixin: type[FusedModule], original: type, family: Family) -> type:
    if (mixin, original, family) not in _classes:
        attributes = {"family": family, "original": original, **mixin.own_attributes(original)}
        # The same names, by which checkpoints, device maps and FSDP policies know a class.
        attributes |= {"__module__": original.__module__, "__doc__": original.__doc__}
        _classes[mixin, original, family] = type(original.__name__, (mixin, original), attributes)
    return _classes[mixin, original, family]


def _blank(mixin: type[FusedModule], original: type, family_name: str) -> Any:
    family = next(family for family in FAMILIES if family.name == family_name)
    return object.__new__(_mixed(mixin, original, family))
