"""Imports and includes point one way."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python" / "fusedformer"
# A folder may import from itself and from those before it.
ORDER = ["_C", "reference", "backends", "triton", "ops", "layers", "nn", "models", "cli"]
MAY_INCLUDE = {
    "common": {"common"},
    "cpu": {"common", "cpu"},
    "cuda": {"common", "cuda"},
    "bindings": {"common", "cpu", "cuda", "bindings", "torch"},
}


def imports(path):
    """The dotted names that a file imports from within the package, less its name."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (start + alias.name for alias in node.names)
            yield from (name.split(".")[1:] for name in names if name.startswith("fusedformer."))


@pytest.mark.parametrize("folder", ORDER[1:])
def test_a_folder_imports_only_those_below_it(folder):
    used = {name[0] for path in (PACKAGE / folder).rglob("*.py") for name in imports(path)}
    assert used
    assert used <= set(ORDER[: ORDER.index(folder) + 1])


def test_no_files_import_each_other_in_a_circle():
    files = {
        tuple(x for x in path.relative_to(PACKAGE).with_suffix("").parts if x != "__init__"): path
        for path in PACKAGE.glob("*/**/*.py")
    }

    def file_of(name):
        return next(
            (tuple(name[:n]) for n in range(len(name), 0, -1) if tuple(name[:n]) in files), None
        )

    # A package's own __init__ runs before its files whatever they import.
    graph = {
        file: {x for x in map(file_of, imports(path)) if x and x != file[: len(x)]}
        for file, path in files.items()
    }
    assert ("models", "families", "bert") in graph[("models", "families")]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_kernels_know_neither_torch_nor_each_other(folder):
    text = "".join(path.read_text() for path in (ROOT / "csrc" / folder).rglob("*.*"))
    included = set(re.findall(r'#include ["<](common|cpu|cuda|bindings|torch|ATen|c10)/', text))
    assert {folder} <= included <= MAY_INCLUDE[folder]
