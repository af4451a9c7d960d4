"""What nvcc made of the kernels, for every architecture that was built."""

import re
import subprocess
from collections import defaultdict
from importlib.util import find_spec

import pytest

from fusedformer.backends import cuda_library
from fusedformer.backends.cpu import extension

triton = pytest.importorskip("triton", reason="its wheel carries cuobjdump")
pytestmark = pytest.mark.skipif(bool(extension.cuda_obstacle), reason=extension.cuda_obstacle)


def dump(option):
    library = find_spec("fusedformer._cuda").origin
    command = [triton.knobs.nvidia.cuobjdump.path, option, library]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def by_architecture(text, separator):
    """(architecture, a kernel's mangled name, what follows it) for each kernel."""
    for section in text.split("arch = ")[1:]:
        for kernel in section.split(separator)[1:]:
            yield section.split()[0], re.match(r"\w+", kernel)[0], kernel


@pytest.fixture(scope="module")
def instructions():
    """{(architecture, kernel): the set of its instructions}"""
    return {
        (architecture, name): set(re.findall(r"\*/ +(?:@!?U?P\d )?([A-Z][\w.]+)", code))
        for architecture, name, code in by_architecture(dump("-sass"), "Function : ")
    }


def uses(found, pattern):
    return any(re.match(pattern, instruction) for instruction in found)


def test_no_kernel_spills():
    kernels = list(by_architecture(dump("-res-usage"), "Function "))
    assert len(kernels) > 60
    assert [(arch, name) for arch, name, usage in kernels if "STACK:0 " not in usage] == []


def test_the_intended_instructions(instructions):
    counts = defaultdict(lambda: [0, 0])
    for (architecture, name), found in instructions.items():
        assert not uses(found, r"ATOM|RED\.|D(ADD|MUL|FMA)"), name
        if "Blocking" in name:
            is_float32 = "BlockingIf" in name
            assert uses(found, r"LDGSTS\.E\.BYPASS.*\.128"), name
            assert uses(found, r"STG\.E\.128"), name
            # Float32 on tensor cores would be TF32.
            is_grouped = architecture == "sm_90a" and "attention" in name
            product = r"HGMMA\.64x\d+x16\.F32" if is_grouped else r"HMMA\.16816\.F32"
            assert uses(found, product) == uses(found, "HG?MMA") != is_float32, name
            counts[architecture.removesuffix("a")][0] += 1
        elif "8few_rowsI" in name:
            assert uses(found, r"LDG\.E\.128"), name
            assert uses(found, r"HMMA\.16816\.F32"), name
        elif re.search("(rotary|cross_entropy)ILi8E", name):
            assert uses(found, r"LDG\.E\.128"), name
            assert uses(found, r"STG\.E\.128"), name
        elif re.search(r"(softmax|norm|activation)_\w+ward\w*?ILi8E", name):
            assert uses(found, r"LDG\.E\.128"), name
            assert uses(found, r"STG\.E\.128"), name
            assert "activation" in name or uses(found, "SHFL.BFLY"), name
            counts[architecture][1] += 1
    assert set(map(tuple, counts.values())) == {(43, 50)}


@pytest.mark.skipif(bool(cuda_library.hopper_absence()), reason="they are not built")
@pytest.mark.parametrize(
    ("family", "count", "own", "with_moved_registers"),
    [
        ("6linear.*Tiling|hidden_backward.*Tiling", 18, ["UTMALDG.2D", "STSM", r"STG\.E\.128"], 10),
        ("weight_gradients.*Tiling", 2, ["UTMALDG.2D"], 2),
        ("hopper9attentionI", 16, ["UTMALDG.4D", r"STG\.E\.128"], 16),
    ],
    ids=["products", "weight gradients", "attention"],
)
def test_hoppers_kernels_use_wgmma_and_tma(instructions, family, count, own, with_moved_registers):
    kernels = [found for (_, name), found in instructions.items() if re.search(family, name)]
    assert len(kernels) == count
    for found in kernels:
        for intended in (r"HGMMA\.64x\d+x16\.F32", *own):
            assert uses(found, intended), intended
    assert sum(uses(found, "USETMAXREG") for found in kernels) == with_moved_registers


def test_every_kernel_that_may_start_early_waits(instructions):
    for (architecture, name), found in instructions.items():
        assert uses(found, "ACQBULK") == (int(re.search(r"\d+", architecture)[0]) >= 90), name
