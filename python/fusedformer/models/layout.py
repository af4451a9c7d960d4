"""Finding a module's parts by their paths. This runs at every call, so paths are parsed once."""

from typing import Any

from torch import nn

from fusedformer.nn.inspection import global_observer, is_stock
from fusedformer.nn.provenance import foreign_code

Parts = dict[str, Any]


class Layout:
    """Where a module's parts are: submodules or plain attributes, by dotted path.

    `containers` gives the class of each submodule whose forward is bypassed. In a class name or a
    step of a path, "a|b" is whichever exists. A path that ends in "?" may lead nowhere.
    """

    def __init__(self, containers: dict[str, str], **parts: str) -> None:
        self.paths = parts
        places = {"": 0}
        self._steps: list[tuple[int, list[str]]] = []

        def place(path: str) -> int:
            if path not in places:
                parent, _, name = path.rpartition(".")
                self._steps.append((place(parent), name.split("|")))
                places[path] = len(self._steps)
            return places[path]

        self._containers = [(path, place(path), cls.split("|")) for path, cls in containers.items()]
        self._parts = [(name, place(path.rstrip("?"))) for name, path in parts.items()]

    def read(self, module: nn.Module, source: str) -> tuple[Parts, str | None]:
        """Each part by name, None if it is missing; and why the containers, whose classes come from
        the Python module `source`, cannot be bypassed, if they cannot."""
        found = self._walk(module)
        parts = {name: found[index] for name, index in self._parts}
        if observer := global_observer():
            return parts, f"{observer} is active"
        for path, index, names in self._containers:
            if not is_stock(found[index], source, names):
                if type(found[index]).__name__ in names and (code := foreign_code(found[index])):
                    return parts, f"{code} is replaced"
                return parts, f"{path} has a hook, or is not a plain {' or '.join(names)}"
        return parts, None

    def find(self, module: nn.Module) -> Parts:
        found = self._walk(module)
        return {name: found[index] for name, index in self._parts}

    def find_containers(self, module: nn.Module) -> list[Any]:
        found = self._walk(module)
        return [found[index] for _, index, _ in self._containers]

    def missing(self, module: nn.Module) -> list[str]:
        absent = (self.paths[name] for name, part in self.find(module).items() if part is None)
        return [path for path in absent if not path.endswith("?")]

    def _walk(self, module: nn.Module) -> list[Any]:
        found: list[Any] = [module]
        for parent, names in self._steps:
            part = None
            if found[parent] is not None:
                state = found[parent].__dict__
                for name in names:
                    part = state[name] if name in state else state["_modules"].get(name)
                    if part is not None:
                        break
            found.append(part)
        return found
