"""Finding a module's parts: submodules or plain attributes, by dotted path."""

from typing import Any

from torch import nn

from fusedformer.layers.inspection import is_stock
from fusedformer.layers.provenance import foreign_code

# In a step, "a|b" is whichever exists. A path that ends in "?" may lead nowhere.
Path = str
# The class, or "A|B" for either, of each module whose forward we replace or rely on.
Bypassed = dict[Path, str]


def find(module: Any, path: Path | None) -> Any:
    """None if it is missing."""
    if path is None:
        return None
    for step in path.rstrip("?").split("."):
        state, module = module.__dict__, None
        for name in step.split("|"):
            if module is None:
                module = state[name] if name in state else state["_modules"].get(name)
        if module is None:
            break
    return module


def first_missing(module: nn.Module, description: Any) -> Path | None:
    """Of a description's paths, which are its fields that do not name a class."""
    for name, value in vars(description).items():
        for path in (
            () if name.endswith("class") else value if isinstance(value, tuple) else (value,)
        ):
            if isinstance(path, str) and not path.endswith("?") and find(module, path) is None:
                return path
    return None


def why_unknown(module: nn.Module, bypassed: Bypassed, source: str) -> str | None:
    """Why these parts, whose classes come from the Python module `source`, must be called."""
    for path, classes in bypassed.items():
        part, names = find(module, path), classes.split("|")
        if not is_stock(part, source, names):
            if type(part).__name__ in names and (code := foreign_code(part)):
                return f"{code} is replaced"
            return f"{path} has a hook, or is not a plain {' or '.join(names)}"
    return None
