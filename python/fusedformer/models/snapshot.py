"""Noticing any change to a tree of modules, in a third of the time that inspecting it takes."""

from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from fusedformer.nn.provenance import foreign_code

_TABLES = (
    "_parameters",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)


class Snapshot:
    """Classes and their code, attributes, children, hooks and configurations, by identity. It does
    not keep the root alive."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        own = [vars(module) for module in modules]
        configs = {id(state["config"]): vars(state["config"]) for state in own if "config" in state}
        self._tables = [
            *own,
            *configs.values(),
            *(state[name] for state in own for name in _TABLES),
        ]
        self._sizes = list(map(len, self._tables))
        self._views = [table.values() for table in self._tables if table]
        self._values = list(chain.from_iterable(self._views))
        self._children = modules[1:]
        self._classes = list(map(type, self._children))
        self._one_of_each_class = list(
            dict(zip(self._classes, self._children, strict=True)).values()
        )
        self._foreign = list(map(foreign_code, self._one_of_each_class))
        self._weights = list(root.parameters())

    def holds(self) -> bool:
        return (
            list(map(len, self._tables)) == self._sizes
            and all(map(is_, chain.from_iterable(self._views), self._values))
            and list(map(type, self._children)) == self._classes
            and list(map(foreign_code, self._one_of_each_class)) == self._foreign
        )

    def places(self) -> list[Any]:
        """Where and how each weight lies, which assigning to its `data` changes."""
        readers = Tensor.data_ptr, Tensor.stride, attrgetter("shape"), attrgetter("dtype")
        return [list(map(read, self._weights)) for read in readers]
