"""The int8 kernels for Arm, under qemu. Debian has both tools: qemu-user, g++-aarch64-linux-gnu."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from fusedformer.ops.int8_packing import pack, quantize_weight
from fusedformer.reference import int8 as reference

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "csrc"
PARTS = "activation", "block", "int8_linear", "memory", "processor"
SHAPES = [(1, 1, 1), (5, 7, 33), (13, 384, 200), (14, 769, 65), (31, 576, 192), (40, 3072, 80)]


def cases():
    """What the driver reads, and what it should write."""
    given, expected = [], []
    for rows, inputs, outputs in SHAPES:
        x, shifts = torch.randn(rows, inputs), torch.randn(inputs)
        x[1:2, 0], x[2:3] = 1e6, shifts
        weight = quantize_weight(torch.randn(outputs, inputs), shifts)
        packed = pack(weight)
        given += torch.tensor([rows, len(packed)]), packed, x
        expected.append(reference.linear(x, weight, None, 0, None))
    return (b"".join(x.numpy().tobytes() for x in part) for part in (given, expected))


@pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and qemu"
)
def test_both_forms_equal_the_reference(tmp_path):
    flags = "-std=c++20 -O2 -Wall -Wextra -Werror -ffp-contract=fast -static -DFF_ISA=neon"
    files = HERE / "int8_driver.cpp", *(SOURCES / "cpu" / f"{x}.cpp" for x in PARTS)
    driver = tmp_path / "driver"
    subprocess.run([COMPILER, *flags.split(), "-I", SOURCES, *files, "-o", driver], check=True)
    given, expected = cases()
    for processor, form in (("neoverse-n1", b"dot"), ("cortex-a72", b"plain")):
        command = [EMULATOR, "-cpu", processor, driver]
        result = subprocess.run(command, input=given, capture_output=True, check=True)
        assert result.stderr == form
        assert result.stdout == expected
