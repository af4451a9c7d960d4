"""Builds in place for this card alone, and fails for each part that is missing afterwards."""

import os
import platform
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu.results import Record
from benchmarks.gpu.worker import Case, Failure, Skip, Worker

# If one does not compile the next is tried, so that the other backends still get their results.
BUILDS = {"everything": "", "without CUDA": "-DFUSEDFORMER_CUDA=OFF"}


def capability(worker: Worker) -> str:
    if worker.rehearse:
        return "9.0"
    if not torch.cuda.is_available():
        raise Failure("torch finds no GPU; --rehearse runs on the CPU")
    return "{}.{}".format(*torch.cuda.get_device_capability())


def describe_card(worker: Worker) -> Record:
    packages = filter(find_spec, ("torch", "triton", "transformers"))
    return {
        "capability": capability(worker),
        "name": "no card (a rehearsal)" if worker.rehearse else torch.cuda.get_device_name(),
        "cores": len(os.sched_getaffinity(0)),
        "versions": {"Python": platform.python_version()} | {x: version(x) for x in packages},
    }


def compile_in_place(architecture: str, folder: Path) -> None:
    for name, cmake_option in BUILDS.items():
        settings = {
            "TORCH_CUDA_ARCH_LIST": architecture,
            "FUSEDFORMER_BUILD_FOLDER": str(folder),  # a second attempt keeps the first's objects
            "CMAKE_ARGS": f"{os.environ.get('CMAKE_ARGS', '')} {cmake_option}",
        }
        command = [sys.executable, "setup.py", "--quiet", "egg_info", "build_ext", "--inplace"]
        if subprocess.run(command, env=os.environ | settings).returncode == 0:
            if cmake_option:
                raise Failure(f"it compiles only {name}; the log has the errors")
            return
    raise Failure("it does not compile; the log has the errors")


def compile_if_asked(worker: Worker) -> None:
    if not worker.job.build:
        raise Skip("the existing build is used")
    compile_in_place(capability(worker), worker.folder / "cmake")


def import_package() -> Record:
    from fusedformer.backends import cuda_library

    return {"cuda": cuda_library.description()}


def require_cuda_backend(worker: Worker) -> None:
    from fusedformer.backends import cuda_library

    if reason := cuda_library.absence():
        # A rehearsal does not use it, and must pass where there is no nvcc.
        raise (Skip if worker.rehearse else Failure)(f"THERE IS NO CUDA BACKEND: {reason}")
    if not worker.rehearse and (reason := cuda_library.problem(0, False)):
        raise Failure(f"THE CUDA BACKEND CANNOT RUN: {reason}")


def main() -> None:
    worker = Worker()
    worker.serve(
        [
            Case("card", partial(describe_card, worker)),
            Case("compile", partial(compile_if_asked, worker), worker.job.seconds_left + 5),
            Case("import", import_package),
            Case("CUDA backend", partial(require_cuda_backend, worker)),
        ]
    )


if __name__ == "__main__":
    main()
