"""Whose code a module runs.

A class's name proves nothing: its methods, the functions that they call and transformers'
registries can all be replaced at any time. So a class is reviewed by following the names in its
methods' code, and checking where each function was compiled from. The review notes every attribute
that it read. A later call only reads those again, in one C loop, and compares.
"""

import dis
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import cache
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from fusedformer.backends.compiling import constant_when_compiling
from fusedformer.layers import hub_kernels

_LIBRARIES = {"fusedformer", "kernels", "peft", "sentence_transformers", "torch", "transformers"}
_ACTIVATIONS = "transformers.activations"  # whose `gelu` is an instance of a module
# The code that does a layer's arithmetic. Only here are global names followed, besides methods.
_ARITHMETIC = (
    "torch.nn.",
    _ACTIVATIONS,
    "transformers.integrations.sdpa_attention",
    "transformers.masking_utils",
    "transformers.models.",
    "transformers.pytorch_utils",
)
_PLUMBING = ("_", "has_", "handle_", "is_")
_CALLED = ("__call__", "forward")
# Code that names `to` or `type` means a tensor's.
_MODULE_METHODS = frozenset(dir(nn.Module)) - {"forward"}


def foreign_code(module: Any) -> str | None:
    """Names a function that calling `module` would run, and that is not its library's own."""
    return foreign_code_behind(module, None, _CALLED)


def foreign_code_behind(
    module: Any, base: type | None, entries: tuple[str, ...], excused: str | None = None
) -> str | None:
    """The same for `base.entry(module)`, which a fused class replaces or wraps. The instance may
    override the method `excused`."""
    cls, state = type(module), module.__dict__
    if is_dynamo_compiling():
        foreign, methods = _verdict(cls, base, entries)
        for name in methods:  # so that the compiled code is guarded by them
            callable(getattr(cls, name))
        callable(getattr(base or cls, entries[-1]))
        overridden = [name for name in methods if name in state]
    else:
        review = _reviews.get(key := (id(cls), base, entries))
        if review is None or list(map(getattr, review.owners, review.names)) != review.found:
            review = _reviews[key] = _Review(cls, base, entries)
        if state.keys().isdisjoint(review.methods) and "_kernel_funcs" not in state:
            return review.foreign
        foreign, overridden = review.foreign, sorted(state.keys() & review.methods)
    for name in overridden:
        is_known = name == "forward" and hub_kernels.has_known_kernel(module)
        if not (name == excused or is_known or is_own_method(module, name)):
            return f"{name} of one {cls.__name__}"
    for function in hub_kernels.functions_of(module):
        if "forward" in vars(function) and not (
            is_own_method(function, "forward") or hub_kernels.has_known_kernel(function)
        ):
            return f"a function of one {cls.__name__}"
    return foreign


def is_own_method(module: Any, name: str) -> bool:
    """Whether an instance's attribute is just its class's method, as an undone patch leaves it."""
    value = module.__dict__[name]
    return (
        isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is getattr(type(module), name)
    )


def source_module(function: Any) -> str:
    """The Python module that a function was compiled from. `functools.wraps` cannot disguise it."""
    if not isinstance(function, FunctionType):
        return (function.__module__ or "") if isinstance(function, BuiltinFunctionType) else ""
    names = function.__globals__
    return names["__name__"] if function.__code__.co_filename == names.get("__file__") else ""


# For a quick test that they are not patched.
TORCHS_FORWARDS = {
    cls.forward for cls in (nn.Linear, nn.LayerNorm) if source_module(cls.forward) == cls.__module__
}


@constant_when_compiling
def is_library_function(function: Any) -> bool:
    return all(is_library(source_module(x)) for x in _wrappers(function))


@cache
def is_library(source: str) -> bool:
    package = _package(source)
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _package(source: str) -> str:
    return source.partition(".")[0]


class _Review:
    def __init__(self, cls: type, base: type | None, entries: tuple[str, ...]) -> None:
        self._cls = cls
        self._read: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._followed: set[tuple[FunctionType, bool]] = set()
        self.foreign: str | None = None
        self.methods: set[str] = set()  # which an instance's attributes would override
        for name in entries:
            if base is None or name != entries[0]:
                self.methods.add(name)
            self._method(base or cls, name)
        self.methods.discard("__call__")
        self.owners, self.names, self.found = map(list, zip(*self._read.values(), strict=True))

    def _watch(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        self._read[id(owner), name] = owner, name, _frozen(value)
        return value

    def _reject(self, name: str) -> None:
        self.foreign = self.foreign or name

    def _method(self, cls: type, name: str) -> None:
        """Checks the definition that applies, and those that our own methods stand in front of."""
        for owner in cls.__mro__:
            if _package(owner.__module__) == "fusedformer" and owner is not cls:
                continue
            if not hasattr(owner, name):
                continue
            value = self._watch(owner, name)
            chain = _wrappers(value.__func__ if isinstance(value, MethodType) else value)
            sources = [source_module(function) for function in chain]
            if not all(map(is_library, sources)):
                self._reject(f"{owner.__name__}.{name}")
            elif name == "__call__":
                pass  # which tracers wrap
            elif _package(sources[-1]) == "fusedformer":
                continue
            elif _is_method_of(chain[-1], owner) and not _has_other_wrappers(sources):
                self._follow(chain[-1], is_method=True)
            else:
                self._reject(f"{owner.__name__}.{name}")
            return

    def _follow(self, function: FunctionType, is_method: bool) -> None:
        if (function, is_method) in self._followed:
            return
        self._followed.add((function, is_method))
        names = dict.fromkeys(names_in(function.__code__))
        for name in names if is_method else ():
            if name not in _MODULE_METHODS and _is_function(getattr(self._cls, name, None)):
                self.methods.add(name)
                self._method(self._cls, name)
        if (source := source_module(function)).startswith(_ARITHMETIC):
            self._attributes(sys.modules[source], _globals_in(function.__code__), names, set())

    def _attributes(
        self, module: ModuleType, firsts: Iterable[str], names: Iterable[str], seen: set[Any]
    ) -> None:
        """What one of `firsts` and then `names` can reach, as in `torch.nn.functional.linear`."""
        seen.add(module)
        for name in firsts:
            value = vars(module).get(name)
            if isinstance(value, ModuleType):
                if value not in seen and _package(value.__name__) in ("torch", "transformers"):
                    self._attributes(value, names, names, seen)
            elif _package(module.__name__) == "torch" and name.startswith(_PLUMBING):
                continue
            elif isinstance(value, nn.Module) and type(value).__module__ == _ACTIVATIONS:
                self._activation(self._watch(module, name), name)
            elif _is_function(value):
                # One of torch's functions may have been put in another's place.
                own_name = name if module is nn.functional else ""
                self._function(self._watch(module, name), f"{module.__name__}.{name}", own_name)
            elif hasattr(type(value), "_global_mapping"):
                self._registry(self._watch(module, name), name)

    def _activation(self, module: Any, name: str) -> None:
        forward = self._watch(module, "forward")
        self._function(getattr(forward, "__func__", forward), name, "")
        if self._watch(module, "_forward_hooks") | self._watch(module, "_forward_pre_hooks"):
            self._reject(name)

    def _registry(self, registry: Any, name: str) -> None:
        entries = self._watch(registry, "_global_mapping") | self._watch(registry, "_local_mapping")
        for key in ("sdpa", "eager"):
            if key in entries:
                self._function(entries[key], f"{name}[{key!r}]", key)

    def _function(self, value: Any, label: str, own_name: str) -> None:
        if type(value).__name__ == "ScriptFunction":  # as DeBERTa's are in transformers 5.17
            value = getattr(value, "_torchdynamo_inline", value)
        chain = _wrappers(hub_kernels.function_inside(value))
        sources = [source_module(x) for x in chain if not hasattr(type(x), "cache_info")]
        if not all(map(is_library, sources)) or own_name not in chain[-1].__name__:
            self._reject(label)
        elif isinstance(chain[-1], FunctionType):
            self._follow(chain[-1], is_method=False)


# By a class's id, because a fused leaf's class equals its original. A review keeps its class alive.
_reviews: dict[tuple[int, type | None, tuple[str, ...]], _Review] = {}


def reviewed_attributes(classes: list[type]) -> tuple[list[Any], list[str], list[Any]]:
    """The owners, names and present values of all that the verdicts on these classes rest on."""
    ids = set(map(id, classes))
    read = {
        (id(owner), name): (owner, name)
        for key, review in list(_reviews.items())
        if key[0] in ids
        for owner, name in zip(review.owners, review.names, strict=True)
    }
    owners, names = [owner for owner, _ in read.values()], [name for _, name in read.values()]
    return owners, names, list(map(_frozen, map(getattr, owners, names)))


def _frozen(value: Any) -> Any:
    return value.copy() if type(value) in (dict, OrderedDict) else value


@constant_when_compiling
def _verdict(
    cls: type, base: type | None, entries: tuple[str, ...]
) -> tuple[str | None, tuple[str, ...]]:
    review = _Review(cls, base, entries)
    return review.foreign, tuple(sorted(review.methods))


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _wrappers(function: Any) -> list[Any]:
    """A function, and all that it wraps."""
    chain = [function]
    while (inner := getattr(chain[-1], "__wrapped__", None)) is not None and inner not in chain:
        if _package(source_module(chain[-1])) == "fusedformer":
            break  # ours calls whatever the original class has at the time
        chain.append(inner)
    return chain


def _is_method_of(function: Any, cls: type) -> bool:
    definer = function.__qualname__.rpartition(".")[0]
    return any(definer == base.__qualname__ for base in cls.__mro__)


def _has_other_wrappers(sources: list[str]) -> bool:
    """As `torch.autocast` or `torch.no_grad` around a layer's forward, which a user put there."""
    return (
        sources[-1].startswith(_ARITHMETIC) and len(set(map(_package, sources)) - {"kernels"}) > 1
    )


def names_in(code: CodeType) -> Iterator[str]:
    return (name for part in _nested(code) for name in part.co_names)


def _globals_in(code: CodeType) -> list[str]:
    steps = (step for part in _nested(code) for step in dis.get_instructions(part))
    return list(dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
