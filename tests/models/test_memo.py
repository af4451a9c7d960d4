"""What was found of a module is kept until anything in it changes, and no longer."""

import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from torch import nn

from fusedformer.backends.cpu import extension
from fusedformer.layers.memo import remembered


def anew(module):
    return object()


def assign(module):
    module.eps = module.eps + 1


# Those that go around `Module.__setattr__` run often enough for Python to specialise them.
CHANGES = {
    "attribute": assign,
    "bare attribute": lambda module: object.__setattr__(module, "eps", module.eps + 1),
    "item": lambda module: vars(module).update(eps=module.eps + 1),
    "new attribute": lambda module: setattr(module, f"a{len(vars(module))}", 1),
    "deletion": lambda module: delattr(module, list(vars(module))[-1]),
    "hook": lambda module: module.register_forward_hook(print),
    "child": lambda module: module.add_module("child", nn.Identity()),
    "weight's type": lambda module: setattr(
        module, "bias", nn.Parameter(torch.ones(2)) if module.bias is None else None
    ),
    "config": lambda module: assign(module.config),
}


class Config:
    def __init__(self):
        self.eps = 0


@pytest.mark.parametrize("change", CHANGES)
def test_each_of_many_changes_is_noticed(change):
    norm = nn.LayerNorm(2)
    vars(norm).update(config=Config(), **{f"spare{i}": i for i in range(200)})
    model = nn.Sequential(nn.Sequential(norm))
    for _ in range(200):
        before = remembered(model, anew)
        assert remembered(model, anew) is remembered(model, anew) is before
        CHANGES[change](norm)
        assert remembered(model, anew) is not before


def test_children_are_compared_only_after_a_change():
    model, other = nn.Sequential(nn.LayerNorm(2)), nn.Sequential(nn.LayerNorm(2))
    found, *_ = (remembered(x, anew) for x in (model, other, model))
    with patch.object(extension, "holds_values", wraps=extension.holds_values) as compare:
        assert remembered(model, anew) is found
        assert compare.call_count == 1
        assign(other[0])
        assert remembered(model, anew) is found
        assert compare.call_count == 4


def test_changes_are_noticed_where_other_libraries_have_all_the_watchers():
    program = """
import ctypes, contextlib, torch
from fusedformer.layers.memo import remembered
ignore = ctypes.PYFUNCTYPE(ctypes.c_int)(lambda: 0)
with contextlib.suppress(RuntimeError):
    while True:
        ctypes.pythonapi.PyDict_AddWatcher(ignore)
model, read = torch.nn.Sequential(torch.nn.LayerNorm(2)), lambda x: x[0].eps
for eps in range(3):
    model[0].eps = eps
    assert remembered(model, read) == remembered(model, read) == eps
"""
    subprocess.run([sys.executable, "-c", program], check=True)
