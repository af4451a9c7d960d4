"""Builds the extension with CMake and Ninja. The package's metadata is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def tool(name: str, folder_attribute: str) -> str:
    """The program from this environment's package of that name, or else the one on the PATH."""
    folder = getattr(import_module(name), folder_attribute, None) if find_spec(name) else None
    if (path := shutil.which(name, path=folder) or shutil.which(name)) is None:
        raise SystemExit(f"fusedformer needs {name} to build: pip install {name}")
    return path


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if ext.optional:  # CMake makes it with the other one, if it finds nvcc
            return
        torch = find_spec("torch")
        if torch is None or torch.origin is None:
            raise SystemExit("fusedformer needs torch's headers to build: install torch first")
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name))
            .resolve()
            .parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "TORCH_ROOT": Path(torch.origin).parent,
            "TORCH_VERSION": version("torch"),
            "CMAKE_MAKE_PROGRAM": tool("ninja", "BIN_DIR"),
        }
        cmake = tool("cmake", "CMAKE_BIN_DIR")
        options = [f"-D{name}={value}" for name, value in settings.items()]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        # A build folder that is kept makes the next build incremental. Any other starts afresh,
        # because an earlier build's cache may point into an environment that pip has deleted.
        kept = os.environ.get("FUSEDFORMER_BUILD_FOLDER")
        folder = kept or self.build_temp
        configure = [cmake, "-G", "Ninja", "-S", ".", "-B", folder, *([] if kept else ["--fresh"])]
        subprocess.run([*configure, *options], check=True)
        subprocess.run([cmake, "--build", folder], check=True)


extensions = [
    Extension("fusedformer._C", sources=[]),
    Extension("fusedformer._cuda", sources=[], optional=True),
]
setup(ext_modules=extensions, cmdclass={"build_ext": CMakeBuild})
