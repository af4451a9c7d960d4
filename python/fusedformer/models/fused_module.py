"""Fusing one instance by giving it a subclass of its own class.

Unlike a replaced `forward` attribute, this holds no reference to the instance. So copies and
DataParallel replicas use their own weights, `del model` frees memory at once, and transformers'
gradient checkpointing wraps the new forward as it did the old one.
"""

from functools import cache
from typing import Any, ClassVar

from torch import nn

from fusedformer.models.families import FAMILIES
from fusedformer.models.family import Family, find
from fusedformer.nn.inspection import has_global_hooks, is_plain


class FusedModule:
    """The base of the classes that are mixed in front of a model's own."""

    family: ClassVar[Family]
    original: ClassVar[type]

    @classmethod
    def apply_to(cls, module: nn.Module, family: Family) -> None:
        module.__class__ = _mixed(cls, type(module), family)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The mixed class has no importable name, so it is pickled as its ingredients.
        mixin = next(c for c in type(self).__mro__ if FusedModule in c.__bases__)
        return _blank, (mixin, self.original, self.family.name), nn.Module.__getstate__(self)  # type: ignore[arg-type]


@cache
def _mixed(mixin: type, original: type, family: Family) -> type:
    # The same name, because device maps and FSDP policies find layers by it.
    attributes = {"family": family, "original": original, "__module__": mixin.__module__}
    return type(original.__name__, (mixin, original), attributes)


def _blank(mixin: type, original: type, family_name: str) -> Any:
    family = next(family for family in FAMILIES if family.name == family_name)
    return object.__new__(_mixed(mixin, original, family))


def changed_container(module: Any, family: Family, containers: dict[str, str]) -> str | None:
    """Why the forwards of these submodules cannot be bypassed, if they cannot."""
    if has_global_hooks():
        return "a global module hook is registered"
    for path, name in containers.items():
        if not is_plain(find(module, path), family.cls(name)):
            return f"{path} has a hook, or is not a plain {name}"
    return None
