"""Which backend serves a call.

Most backends are a module of kernels that fill tensors which the op has allocated: see `protocol`.
"torch" and "reference" are made of PyTorch's own operators, which autograd differentiates.
"""

import importlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from typing import cast

import torch

from fusedformer.backends import cpu as cpu
from fusedformer.backends import cuda_library
from fusedformer.backends.compiling import constant_when_compiling
from fusedformer.backends.protocol import Kernels

REFERENCE, TORCH = "reference", "torch"
_MODULES = {
    "cpu": "fusedformer.backends.cpu",
    "cuda": "fusedformer.backends.cuda",
    "cublas": "fusedformer.backends.cublas",
    "triton": "fusedformer.triton",
}
_NAMES = (*_MODULES, TORCH, REFERENCE)

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
HAS_TRITON = find_spec("triton") is not None and torch.version.hip is None
_INTERPRETS = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"

# On a CPU, the backends that serve every op in each of DTYPES, best first.
ON_CPU = ("cpu", TORCH, "triton") if _INTERPRETS else ("cpu", TORCH)
_defaults = json.loads((files(__name__) / "gpu_defaults.json").read_text())
# op -> kind of call -> backends, best first. The kinds are "small", "half", "float32" and, for
# attention that SDPA's fast kernels refuse or that trains a bias, "unusual".
Table = dict[str, dict[str, list[str]]]
GPU_DEFAULTS: Table = _defaults["backends"]
# What a card has measured takes precedence, for its compute capability.
MEASURED: dict[str, Table] = _defaults["measured"]
# A call with no more work than a pass over so many elements takes the host longer than the card.
SMALL = 1 << 22
# With more rows cuBLAS wins: at 1,024, our small tile would pull 302 MB of bert-base through L2.
SMALL_ROWS = 256
# The widest attention head that a backend's kernels take, where there is a limit.
WIDEST_HEAD = {"cuda": 128, "cublas": 128, "triton": 256}
# Triton uses no tensor cores on older cards.
_LEAST_FOR_TRITON = (8, 0)


@cache
def kernels(name: str) -> Kernels:
    return cast(Kernels, importlib.import_module(_MODULES[name]))


def _checked(name: str, source: str) -> str:
    if name in ("cuda", "cublas") and (reason := cuda_library.absence()):
        raise RuntimeError(f"{source}: there is no {name!r} backend: {reason}")
    if name not in _NAMES:
        raise ValueError(f"{source}: unknown backend {name!r}; choose from {list(_NAMES)}")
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


def kind_of(dtype: torch.dtype, is_small: bool = False) -> str:
    return "small" if is_small else "float32" if dtype is torch.float32 else "half"


def serving(
    op: str, device: torch.device, dtype: torch.dtype, kind: str | None = None
) -> tuple[str, ...]:
    """The backends that can serve this op on plain tensors, best first."""
    if dtype not in DTYPES or device.type == "meta":
        return ()
    if device.type == "cuda":
        return _serving_gpu(op, device.index, kind or kind_of(dtype))
    return ON_CPU if device.type == "cpu" else (TORCH,)


@constant_when_compiling
def _serving_gpu(op: str, index: int, kind: str) -> tuple[str, ...]:
    return _ask_gpu(op, index, kind)


@cache
def _ask_gpu(op: str, index: int, kind: str) -> tuple[str, ...]:
    able, capability = [TORCH], torch.cuda.get_device_capability(index)
    if cuda_library.problem(index, op.endswith("attention")) is None:
        able += "cuda", "cublas"
    if HAS_TRITON and capability >= _LEAST_FOR_TRITON:
        able.append("triton")
    measured = MEASURED.get("{}.{}".format(*capability), {})
    ranking = measured.get(op, {}).get(kind) or GPU_DEFAULTS[op][kind]
    is_product = op in ("linear", "qkv", "feed_forward") and kind != "float32"
    if uses_hopper and is_product and capability == (9, 0) and not cuda_library.hopper_absence():
        ranking = ["cuda", *ranking]
    # What comes after "torch" is never reached, but can be forced.
    return tuple(name for name in dict.fromkeys([*ranking, *able]) if name in able)


def candidates(
    op: str, device: torch.device, dtype: torch.dtype, kind: str | None = None
) -> tuple[str, ...]:
    """`serving`, narrowed to the forced backend if there is one."""
    able = serving(op, device, dtype, kind)
    return able if forced is None else (forced,) if forced in able else ()


# Wherever the card and the build have those kernels.
uses_hopper = True


def _use_hopper(enabled: bool) -> None:
    global uses_hopper
    uses_hopper = enabled
    _ask_gpu.cache_clear()
    if _MODULES["cuda"] in sys.modules:  # which otherwise does this when it is imported
        cuda_library.use_hopper(enabled)


def _checked_hopper(enabled: bool, source: str) -> bool:
    if enabled and (reason := cuda_library.hopper_absence()):
        raise RuntimeError(f"{source}: there are no Hopper products: {reason}")
    return enabled


@contextmanager
def hopper_products(enabled: bool = True) -> Iterator[None]:
    """Turn Hopper's own products and attention on or off, in the whole process."""
    previous = uses_hopper
    _use_hopper(_checked_hopper(enabled, "hopper_products"))
    try:
        yield
    finally:
        _use_hopper(previous)


if _requested := os.environ.get("FUSEDFORMER_HOPPER_PRODUCTS"):
    _use_hopper(_checked_hopper(_requested != "0", "FUSEDFORMER_HOPPER_PRODUCTS"))


def describe(device: torch.device, dtype: torch.dtype, is_small: bool = False) -> str:
    """Which backend each op uses, in words."""
    ops: dict[str, list[str]] = {}
    for op in GPU_DEFAULTS:
        kind = kind_of(dtype, is_small and (op, dtype) != ("attention", torch.float32))
        best = forced or (*serving(op, device, dtype, kind), REFERENCE)[0]
        ops.setdefault(best, []).append(op)
    if len(ops) == 1:
        return f"the {next(iter(ops))} backend"
    return ", and ".join(f"the {name} backend for {', '.join(ops[name])}" for name in ops)


def fall_back(op: str, reason: str) -> str:
    """The reference, unless one of our kernels is forced."""
    if forced not in (None, REFERENCE, TORCH):
        raise RuntimeError(f"{op}: the forced backend {forced!r} cannot serve {reason}")
    return REFERENCE
