"""Which backend serves a call.

A backend is a module of kernels that fill tensors which the op has allocated. `backends.cpu` shows
the functions that it needs.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from fusedformer.backends import cpu

REFERENCE = "reference"
KERNELS: dict[str, ModuleType] = {"cpu": cpu}
_NOT_BUILT = ("cuda", "triton")

# (device type, dtype) -> the backends that serve every op there, best first.
TABLE: dict[tuple[str, torch.dtype], tuple[str, ...]] = {
    ("cpu", torch.float32): ("cpu",),
    ("cpu", torch.bfloat16): ("cpu",),
    ("cpu", torch.float16): ("cpu",),
}


def _checked(name: str, source: str) -> str:
    if name in _NOT_BUILT:
        raise RuntimeError(f"{source}: this version of fusedformer has no {name!r} kernels")
    if name != REFERENCE and name not in KERNELS:
        raise ValueError(f"{source}: unknown backend {name!r}; choose from {[*KERNELS, REFERENCE]}")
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


def choose(op: str, device_type: str, dtype: torch.dtype) -> str:
    """The backend for plain tensors of this kind."""
    able = TABLE.get((device_type, dtype), ())
    if forced is None:
        return able[0] if able else REFERENCE
    return forced if forced in able else fall_back(op, f"{dtype} tensors on {device_type}")


def fall_back(op: str, reason: str) -> str:
    """The reference, unless another backend is forced."""
    if forced not in (None, REFERENCE):
        raise RuntimeError(f"{op}: the forced backend {forced!r} cannot serve {reason}")
    return REFERENCE
