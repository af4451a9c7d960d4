"""What Triton's compiler makes of the kernels, for cards that need not be here."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.compiles

# Bytes for one block, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {"sm_80": 163 << 10, "sm_89": 99 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10}


def architectures(*in_every_run):
    """One takes four minutes of a core."""
    cases = [
        pytest.param(name, marks=() if name in in_every_run else pytest.mark.exhaustive)
        for name in SHARED_MEMORY
    ]
    return pytest.mark.parametrize("architecture", cases)


@cache
def compiled(architecture, group):
    script = Path(__file__).with_name("offline.py")
    result = subprocess.run(
        [sys.executable, script, architecture, group],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def multiplies(kernel):
    return kernel["name"].startswith(("linear.", "attention_")) and "combine" not in kernel["name"]


def assert_runnable(kernels, architecture):
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[architecture], kernel
        assert kernel["tensor_memory"] <= 512, kernel
        assert not kernel["atomics"], kernel
        assert not kernel["float64"], kernel
        assert not kernel["unset"], kernel


@architectures("sm_90")
def test_the_main_configurations_use_the_hardware_and_do_not_spill(architecture):
    kernels = compiled(architecture, "main_configurations")
    assert_runnable(kernels, architecture)
    assert len({kernel["name"] for kernel in kernels}) == 15
    for kernel in kernels:
        assert kernel["tensor_cores"] == multiplies(kernel), kernel
        assert kernel["wide_loads"], kernel
        assert kernel["stack"] == 0, kernel


@architectures()
def test_every_entry_of_the_table_fits(architecture):
    kernels = compiled(architecture, "whole_table")
    assert_runnable(kernels, architecture)
    products = list(filter(multiplies, kernels))
    assert len(products) == 30
    for kernel in products:
        assert kernel["wide_loads"], kernel
        # Float32 on tensor cores would be TF32, which torch's default setting forbids.
        assert kernel["tensor_cores"] == (kernel["dtype"] == "bf16"), kernel


@architectures("sm_90")
@pytest.mark.exhaustive
def test_unusual_sizes_and_dtypes_compile(architecture):
    kernels = compiled(architecture, "unusual")
    assert_runnable(kernels, architecture)
    assert "add_norm._wide_statistics" in {kernel["name"] for kernel in kernels}


@architectures()
def test_tf32_when_torch_allows_it(architecture):
    kernels = compiled(architecture, "tf32")
    assert_runnable(kernels, architecture)
    assert [kernel["tensor_cores"] for kernel in kernels] == [True] * 9


@pytest.mark.exhaustive
def test_a_new_batch_size_or_length_compiles_nothing():
    kernels = compiled("sm_90", "other_sizes")
    assert len(kernels) > 20
    assert kernels[-1] == {"name": "from here on, nothing new"}
