"""Which backend serves a call.

A backend is a module of kernels that fill tensors which the op has allocated. `backends.cpu` shows
the functions that it needs.
"""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch

from fusedformer.backends import cpu as cpu

REFERENCE = "reference"
_MODULES = {"cpu": "fusedformer.backends.cpu", "triton": "fusedformer.triton"}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
HAS_TRITON = find_spec("triton") is not None and torch.version.hip is None
_INTERPRETS = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"

# device type -> the backends that serve every op there, in each of DTYPES, best first.
TABLE = {
    "cpu": ("cpu", "triton") if _INTERPRETS else ("cpu",),
    "cuda": ("triton",) if HAS_TRITON else (),
}
# Triton uses no tensor cores on older cards.
_LEAST_CAPABILITY = (8, 0)


@cache
def kernels(name: str) -> ModuleType:
    return importlib.import_module(_MODULES[name])


def _checked(name: str, source: str) -> str:
    if name == "cuda":
        raise RuntimeError(f"{source}: this version has no 'cuda' kernels; GPUs use 'triton'")
    if name != REFERENCE and name not in _MODULES:
        raise ValueError(
            f"{source}: unknown backend {name!r}; choose from {[*_MODULES, REFERENCE]}"
        )
    if name == "triton" and not HAS_TRITON:
        raise RuntimeError(f"{source}: the 'triton' backend needs Triton for NVIDIA GPUs installed")
    return name


# A plain global: torch.compile cannot trace a ContextVar, and a thread-local would be lost when
# autograd recomputes a checkpoint on its own thread.
forced: str | None = None
if _requested := os.environ.get("FUSEDFORMER_BACKEND"):
    forced = _checked(_requested, "FUSEDFORMER_BACKEND")


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force a backend, in the whole process. A call that it cannot serve raises."""
    global forced
    previous, forced = forced, _checked(name, "backend")
    try:
        yield
    finally:
        forced = previous


def serving(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """The backends with kernels for plain tensors of this kind, best first."""
    able = TABLE.get(device.type, ()) if dtype in DTYPES else ()
    if able and device.type == "cuda":
        read = torch.cuda.get_device_capability if torch.compiler.is_compiling() else _capability
        return able if read(device) >= _LEAST_CAPABILITY else ()
    return able


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def choose(op: str, device: torch.device, dtype: torch.dtype) -> str:
    able = serving(device, dtype)
    if forced is None:
        return able[0] if able else REFERENCE
    return forced if forced in able else fall_back(op, f"{dtype} tensors on {device}")


def fall_back(op: str, reason: str) -> str:
    """The reference, unless another backend is forced."""
    if forced not in (None, REFERENCE):
        raise RuntimeError(f"{op}: the forced backend {forced!r} cannot serve {reason}")
    return REFERENCE
