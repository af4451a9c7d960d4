"""Which backend serves a call.

A backend is a module of kernels that fill tensors which the op has allocated. `backends.cpu` shows
the functions that it needs.
"""

import importlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from fusedformer.backends import cpu as cpu
from fusedformer.backends import cuda_library

REFERENCE = "reference"
_MODULES = {
    "cpu": "fusedformer.backends.cpu",
    "cuda": "fusedformer.backends.cuda",
    "triton": "fusedformer.triton",
}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
HAS_TRITON = find_spec("triton") is not None and torch.version.hip is None
_INTERPRETS = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"

# On a CPU, the backends that serve every op in each of DTYPES, best first.
ON_CPU = ("cpu", "triton") if _INTERPRETS else ("cpu",)
_defaults = json.loads((files(__name__) / "gpu_defaults.json").read_text())
# On a GPU that can run both, op -> "small", "half" or "float32" -> "cuda" or "triton".
GPU_DEFAULTS: dict[str, dict[str, str]] = _defaults["backends"]
# A call with no more work than a pass over so many elements takes the host longer than the card.
SMALL = 1 << 22
# What no host can run is off by default until it has passed on a card.
PASSED_ON_A_GPU: dict[str, bool] = _defaults["passed_on_a_gpu"]
# The widest attention head that a backend's kernels take, where there is a limit.
WIDEST_HEAD = {"cuda": 128, "triton": 256}
# Triton uses no tensor cores on older cards.
_LEAST_FOR_TRITON = (8, 0)


@cache
def kernels(name: str) -> ModuleType:
    return importlib.import_module(_MODULES[name])


def _checked(name: str, source: str) -> str:
    if name == "cuda" and (reason := cuda_library.absence()):
        raise RuntimeError(f"{source}: there is no 'cuda' backend: {reason}")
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


def serving(
    op: str, device: torch.device, dtype: torch.dtype, is_small: bool = False
) -> tuple[str, ...]:
    """The backends with a kernel for this op on plain tensors of this kind, best first."""
    if dtype not in DTYPES:
        return ()
    if device.type == "cuda":
        kind = "small" if is_small else "float32" if dtype is torch.float32 else "half"
        return _serving_gpu(op, device.index, kind)
    return ON_CPU if device.type == "cpu" else ()


def _serving_gpu(op: str, index: int, kind: str) -> tuple[str, ...]:
    return _ask_gpu(op, index, kind)


# What torch.compiler.assume_constant_result sets, without the second that importing it takes.
vars(_serving_gpu)["_dynamo_marked_constant"] = True


@cache
def _ask_gpu(op: str, index: int, kind: str) -> tuple[str, ...]:
    able, capability = [], torch.cuda.get_device_capability(index)
    if cuda_library.problem(index, op.endswith("attention")) is None:
        able.append("cuda")
    if HAS_TRITON and capability >= _LEAST_FOR_TRITON:
        able.append("triton")
    best = GPU_DEFAULTS[op][kind] if op in GPU_DEFAULTS else "cuda"
    if uses_hopper and op in ("linear", "feed_forward") and capability == (9, 0):
        best = "cuda"
    return tuple(sorted(able, key=lambda name: name != best))


def candidates(
    op: str, device: torch.device, dtype: torch.dtype, is_small: bool
) -> tuple[str, ...]:
    """`serving`, narrowed to the forced backend if there is one."""
    able = serving(op, device, dtype, is_small)
    return able if forced is None else (forced,) if forced in able else ()


@cache
def native_kernels(op: str, device: torch.device, dtype: torch.dtype, _forced: str | None) -> Any:
    """The best candidate for a small input, if it is written in C++."""
    best = candidates(op, device, dtype, True)[:1]
    return kernels(*best) if best in (("cpu",), ("cuda",)) else None


uses_hopper = False


def _use_hopper(enabled: bool, source: str) -> None:
    global uses_hopper
    if enabled == uses_hopper:
        return
    if reason := cuda_library.hopper_absence():
        raise RuntimeError(f"{source}: there are no Hopper products: {reason}")
    cuda_library.load().ff_cuda_use_hopper(enabled)
    uses_hopper = enabled
    _ask_gpu.cache_clear()
    native_kernels.cache_clear()


@contextmanager
def hopper_products(enabled: bool = True) -> Iterator[None]:
    """Use `wgmma` and TMA for products with GELU or ReLU on Hopper cards, in the whole process."""
    previous = uses_hopper
    _use_hopper(enabled, "hopper_products")
    try:
        yield
    finally:
        _use_hopper(previous, "hopper_products")


if _requested := os.environ.get("FUSEDFORMER_HOPPER_PRODUCTS"):
    _use_hopper(_requested != "0", "FUSEDFORMER_HOPPER_PRODUCTS")
elif PASSED_ON_A_GPU["hopper_products"] and not cuda_library.hopper_absence():
    _use_hopper(True, "import")


def describe(device: torch.device, dtype: torch.dtype, is_small: bool = False) -> str:
    """Which backend each op uses, in words."""
    ops: dict[str, list[str]] = {}
    for op in GPU_DEFAULTS:
        best = forced or (*serving(op, device, dtype, is_small), REFERENCE)[0]
        ops.setdefault(best, []).append(op)
    if len(ops) == 1:
        return f"the {next(iter(ops))} backend"
    return ", and ".join(f"the {name} backend for {', '.join(ops[name])}" for name in ops)


def fall_back(op: str, reason: str) -> str:
    """The reference, unless another backend is forced."""
    if forced not in (None, REFERENCE):
        raise RuntimeError(f"{op}: the forced backend {forced!r} cannot serve {reason}")
    return REFERENCE
