"""Finding a module's structure once, and noticing at each call whether it still holds.

What was found is kept on the module, so that a cycle through a hook stays collectable. It holds the
module's children but not the module, and no weight.
"""

from collections.abc import Callable, Hashable
from copy import copy
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from fusedformer.backends.cpu import extension
from fusedformer.layers.hub_kernels import functions_of
from fusedformer.layers.inspection import LORA
from fusedformer.layers.provenance import reviewed_attributes

_KEY = "_fusedformer_memo"
_TABLES = (
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)
# PEFT changes these in place.
_LORA_CONTAINERS = ("_active_adapter", "lora_variant", "merged_adapters", "scaling")


def remembered[Value](module: nn.Module, find: Callable[..., Value], *args: Hashable) -> Value:
    """`find(module, *args)`, which may depend on anything in the module but its weights' values."""
    if is_compiling():
        return find(module, *args)
    state, key = module.__dict__, (find, *args)
    memo = state.setdefault(_KEY, None)
    found = memo.found if memo is not None and memo.holds(module) else {}
    if key not in found:
        found = found | {key: find(module, *args)}
        state[_KEY] = _Memo(module, found)
    return found[key]


def forget(module: nn.Module) -> None:
    module.__dict__.pop(_KEY, None)


class _Memo:
    """Every attribute, child, hook, class and configuration by identity, every weight by its type,
    and the code that `provenance` has reviewed.

    A layer has a hundred dicts, which a model's weights push out of the cache. So Python reports
    changes to them, and they are compared only after one."""

    def __init__(self, root: nn.Module, found: dict[Any, Any]) -> None:
        self.found = found
        modules = list(root.modules())
        modules += [function for x in modules for function in functions_of(x)]
        states = [vars(module) for module in modules]
        configs = {id(x["config"]): vars(x["config"]) for x in states if _has_config(x)}
        self._children, self._classes = modules[1:], list(map(type, modules))
        self._tables = [
            *states[1:],
            *configs.values(),
            *(state[name] for state in states for name in _TABLES),
        ]
        self._values = _values(self._tables)
        adapted = [vars(x) for x in modules if type(x).__module__ == LORA]
        self._containers = [x[name] for x in adapted for name in _LORA_CONTAINERS if name in x]
        self._contents = list(map(copy, self._containers))
        self._root_values = _values(states[:1])
        self._weight_tables = [state["_parameters"] for state in states]
        self._weight_types = _values(self._weight_tables, type)
        self._owners, self._names, self._code = reviewed_attributes(self._classes)
        self._changes_checked: int | None = None
        extension.watch(self._tables + self._weight_tables)

    def holds(self, root: nn.Module) -> bool:
        return (
            extension.holds_values([root.__dict__], self._root_values, False)
            and self._tables_hold()
            and self._containers == self._contents
            and [type(root), *map(type, self._children)] == self._classes
            and list(map(getattr, self._owners, self._names)) == self._code
        )

    def _tables_hold(self) -> bool:
        changes = extension.changes()
        if changes == self._changes_checked or (
            extension.holds_values(self._tables, self._values, False)
            and extension.holds_values(self._weight_tables, self._weight_types, True)
        ):
            self._changes_checked = changes
            return True
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy finds its own


def _has_config(state: dict[str, Any]) -> bool:
    return hasattr(state.get("config"), "__dict__")


def _values(tables: list[dict[str, Any]], convert: Callable[[Any], Any] | None = None) -> list[Any]:
    """As `holds_values` reads them: each table's size, and then its values. `...` matches any."""
    flat: list[Any] = []
    for table in tables:
        flat.append(len(table))
        if convert is not None:
            flat += map(convert, table.values())
        else:
            flat += [... if k == _KEY or isinstance(x, Tensor) else x for k, x in table.items()]
    return flat
