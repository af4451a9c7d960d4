"""Puts the emulator that FUSEDFORMER_EMULATOR names in the place of the CUDA library."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from fusedformer import backends
from fusedformer.backends import cuda_library

IS_LOADED = "FUSEDFORMER_EMULATOR" in os.environ
if IS_LOADED:
    cuda_library.path = os.environ["FUSEDFORMER_EMULATOR"]
    backends.ON_CPU += ("cuda", "cublas")


def run_threads(downwards):
    """Sets the order of blocks, of a block's warps, and of a warp's lanes."""
    cuda_library.load().ff_emulator_reverse(downwards)


@contextmanager
def as_hopper(is_hopper=True):
    """Otherwise the emulator plays an older card, with less shared memory and no wgmma."""
    cuda_library.load().ff_emulator_be_hopper(is_hopper)
    try:
        with (
            patch.object(cuda_library, "runs_hopper_products", lambda device: is_hopper),
            backends.hopper_products(is_hopper),
        ):
            yield
    finally:
        cuda_library.load().ff_emulator_be_hopper(False)


@contextmanager
def without_line(file, line):
    """Kernels skip the barrier or wait on this line of their source."""
    cuda_library.load().ff_emulator_remove(file.encode(), line)
    try:
        yield
    finally:
        cuda_library.load().ff_emulator_remove(b"", 0)


def first_wait(file):
    """The file, and its first line that waits for asynchronous copies."""
    lines = (Path(__file__).parents[2] / "csrc" / "cuda" / file).read_text().splitlines()
    return file, next(number for number, x in enumerate(lines, 1) if "wait_for_copies<" in x)
