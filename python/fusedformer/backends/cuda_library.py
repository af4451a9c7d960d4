"""Loading the library of CUDA kernels, and asking it what a card can run."""

import ctypes
from functools import cache
from importlib.util import find_spec

import torch

from fusedformer.backends.cpu import extension

_spec = None if extension.cuda_obstacle else find_spec("fusedformer._cuda")
path: str | None = _spec.origin if _spec and torch.version.cuda else None


def absence() -> str | None:
    """Why this installation has no CUDA backend, if it has none."""
    if path is not None:
        return None
    if torch.version.hip:
        return "this torch is for AMD cards"
    if extension.cuda_obstacle:
        return f"not built, because {extension.cuda_obstacle}"
    return "its library is missing" if _spec is None else "this torch was built without CUDA"


@cache
def load() -> ctypes.CDLL:
    """Loading it registers its ops."""
    library = ctypes.CDLL(path)
    library.ff_cuda_build.restype = library.ff_cuda_problem.restype = ctypes.c_char_p
    return library


def hopper_absence() -> str | None:
    if path is None or hasattr(load(), "ff_cuda_use_hopper"):
        return absence()
    return "they are built only for sm_90"


def use_hopper(enabled: bool) -> None:
    if not hopper_absence():
        load().ff_cuda_use_hopper(enabled)


@cache
def runs_hopper_products(device: torch.device) -> bool:
    if (
        device.type != "cuda"
        or hopper_absence()
        or torch.cuda.get_device_capability(device) != (9, 0)
    ):
        return False
    return (
        problem(torch.cuda.current_device() if device.index is None else device.index, True) is None
    )


def description() -> str:
    return absence() or f"built with {load().ff_cuda_build().decode()}"


@cache
def problem(device_index: int, tensor_cores: bool) -> str | None:
    """Why a card cannot run the tensor-core kernels, or else the others, if it cannot. It may be
    older than all the code that was built, or its driver may be older than the compiler."""
    if path is None:
        return absence()
    with torch.cuda.device(device_index):
        message = load().ff_cuda_problem(tensor_cores)
    return None if message is None else message.decode()
