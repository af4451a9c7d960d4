"""Finding a module's parts: submodules or plain attributes, by dotted path."""

from functools import cache
from typing import Any

from torch import nn

from fusedformer.backends.compiling import constant_when_compiling
from fusedformer.layers.inspection import is_stock
from fusedformer.layers.provenance import foreign_code

# In a step, "a|b" is whichever exists. A path that ends in "?" may lead nowhere, and an earlier
# step that does is passed over where it is missing. An empty step stays in place.
Path = str
# The class, or "A|B" for either, of each module whose forward we replace or rely on.
Bypassed = dict[Path, str]


def find(module: Any, path: Path | None) -> Any:
    """None if it is missing."""
    if path is None:
        return None
    for names, may_be_missing in _steps(path):
        state, child = module.__dict__, None
        for name in names:
            if child is None:
                child = state[name] if name in state else state["_modules"].get(name)
        if child is not None:
            module = child
        elif not may_be_missing:
            return None
    return module


@constant_when_compiling
def _steps(path: Path) -> tuple[tuple[tuple[str, ...], bool], ...]:
    return _parse(path)


@cache
def _parse(path: Path) -> tuple[tuple[tuple[str, ...], bool], ...]:
    steps = filter(None, path.rstrip("?").split("."))
    return tuple((tuple(x.rstrip("?").split("|")), x.endswith("?")) for x in steps)


def first_missing(module: nn.Module, description: Any) -> Path | None:
    """Of a description's paths, which are its fields that do not name a class."""
    for name, value in vars(description).items():
        for path in (
            () if name.endswith("class") else value if isinstance(value, tuple) else (value,)
        ):
            if isinstance(path, str) and not path.endswith("?") and find(module, path) is None:
                return path
    return None


def first_present(module: nn.Module, paths: tuple[Path, ...]) -> Path | None:
    for path in paths:
        if find(module, path) is not None:
            return path.rstrip("?")
    return None


def why_unknown(module: nn.Module, bypassed: Bypassed, source: str) -> str | None:
    """Why these parts, whose classes come from the Python module `source`, must be called."""
    for path, classes in bypassed.items():
        part, names = find(module, path), classes.split("|")
        if not (is_stock(part, source, names) or (part is None and path.endswith("?"))):
            if type(part).__name__ in names and (code := foreign_code(part)):
                return f"{code} is replaced"
            return f"{path} has a hook, or is not a plain {' or '.join(names)}"
    return None
