"""Importing, building and the command line."""

import os
import platform
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import fusedformer as ff
from fusedformer import backends
from fusedformer.backends import cuda_library
from fusedformer.backends.cpu import extension
from fusedformer.cli.app import app


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )


def test_import_loads_neither_triton_nor_transformers():
    code = "import sys, fusedformer; print({'triton', 'transformers'} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


@pytest.mark.skipif(bool(cuda_library.absence()), reason="needs the CUDA library")
def test_the_cuda_library_loads_and_refuses_cpu_tensors():
    assert "sm_" in cuda_library.description()
    with pytest.raises(NotImplementedError, match="softmax_direct_cuda"):
        backends.kernels("cuda").softmax_direct(torch.ones(2), None, 1.0)
    with pytest.raises(RuntimeError, match="'cuda' cannot serve torch"), ff.backend("cuda"):
        ff.softmax(torch.ones(2))


def test_a_missing_extension_is_an_error():
    result = python("import sys; sys.modules['fusedformer._C'] = None; import fusedformer")
    assert "ImportError: fusedformer's compiled extension is missing" in result.stderr


def test_the_environment_sets_the_backend_and_the_instruction_set():
    code = (
        "from fusedformer.cli.info import environment\n"
        "print(environment()['forced backend'], environment()['in use'])"
    )
    assert (
        python(code, FUSEDFORMER_BACKEND="reference", FUSEDFORMER_CPU_ISA="baseline").stdout
        == "reference baseline\n"
    )
    assert (
        "FUSEDFORMER_BACKEND: unknown backend 'gpu'"
        in python(code, FUSEDFORMER_BACKEND="gpu").stderr
    )


def test_forcing_what_is_not_here_raises(monkeypatch):
    monkeypatch.setattr(cuda_library, "path", None)
    monkeypatch.setattr(extension, "cuda_obstacle", "no working nvcc was found")
    assert "not built, because no working nvcc" in CliRunner().invoke(app, ["info"]).output
    with (
        pytest.raises(RuntimeError, match="no 'cuda' backend: not built, because no"),
        ff.backend("cuda"),
    ):
        pass
    with (
        pytest.raises(ValueError, match=r"'mmx' is not available here; choose from .*baseline"),
        ff.instruction_set("mmx"),
    ):
        pass


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 code")
def test_wide_instructions_stay_in_their_own_namespaces():
    """A function shared between instruction sets, but compiled for AVX, would crash older CPUs."""
    listing = subprocess.run(
        ["objdump", "-dC", "--no-show-raw-insn", extension.__file__],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    functions = re.findall(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)*)", listing, re.MULTILINE)
    avx = [name for name, body in functions if re.search(r":\tv\w+ .*%[xyz]mm", body)]
    avx512 = [name for name, body in functions if "%zmm" in body]
    assert len(avx) > len(avx512) > 20
    assert [name for name in avx if not re.search("::avx(2|512)::", name)] == []
    assert [name for name in avx512 if "::avx512::" not in name] == []


def test_info():
    output = CliRunner().invoke(app, ["info"]).output
    assert re.search(rf"in use +{extension.active_instruction_set()}", output)


def test_check_passes_and_fails_on_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(backends, "ON_CPU", ("cpu",))
    monkeypatch.setattr("fusedformer.cli.check.devices", lambda: [torch.device("cpu")])
    result = CliRunner().invoke(app, ["check"])
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, "All checks passed")
    monkeypatch.setattr(backends.cpu, "softmax_backward", lambda *args: args[3].fill_(float("nan")))
    result = CliRunner().invoke(app, ["check"])
    assert result.exit_code == 1
    assert result.output.count("FAIL") == 3 * sum(extension.instruction_sets().values())


def test_the_build_uses_the_environments_own_tools(monkeypatch, tmp_path):
    cmake, ninja = pytest.importorskip("cmake"), pytest.importorskip("ninja")
    for name in ("cmake", "ninja"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("setuptools.setup", lambda **options: None)
    tool = runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))["tool"]
    assert Path(tool("cmake", "CMAKE_BIN_DIR")).parent == Path(cmake.CMAKE_BIN_DIR)
    assert Path(tool("ninja", "BIN_DIR")).parent == Path(ninja.BIN_DIR)
