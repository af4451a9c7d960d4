"""The emulator catches faults planted in the real kernels."""

import re
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch

import emulated_gpu
import fusedformer as ff

TESTS = Path(__file__).parents[1]
SYNCHRONISATIONS = [
    (path.name, number)
    for path in sorted((TESTS.parent / "csrc" / "cuda").rglob("*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"(__sync(threads|warp)|wait_for_\w+<.*>)\(\);|\.wait\(place", line)
    and "implied" not in line
]


# function, and the shapes of its inputs
ON_ANY_CARD = [
    (ff.add_layer_norm, [(3, 2048), (3, 2048), (2048,)]),
    (ff.add_layer_norm, [(9, 256), (9, 256), (256,)]),
    (ff.feed_forward, [(40, 200), (40, 200), (40,), (200, 40), (200,)]),
    (ff.attention, [(20, 1, 60, 16), (20, 1, 70, 16), (20, 1, 70, 16), (1, 70)]),
    (ff.attention, [(1, 1, 70, 16), (1, 1, 0, 16), (1, 1, 0, 16)]),
    (partial(ff.linear, activation="relu"), [(5, 200), (24, 200)]),
]
ON_HOPPER = [
    (ff.attention, [(1, 1, 70, 16)] * 3),
    (ff.attention, [(1, 1, 70, 16)] * 3 + [(70,)]),
    (ff.attention, [(1, 2, 450, 16)] * 3),
    (ff.linear, [(70, 72), (72, 72)]),
    (ff.linear, [(1100, 456), (136, 456)]),
]
WORKLOADS = ON_ANY_CARD + ON_HOPPER


def results(index, downwards):
    function, shapes = WORKLOADS[index]
    torch.manual_seed(0)
    inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
    emulated_gpu.run_threads(downwards)
    with ff.backend("cuda"), emulated_gpu.as_hopper(index >= len(ON_ANY_CARD)):
        out = function(*inputs)
        return [out, *torch.autograd.grad(out, inputs, torch.randn_like(out))]


sound_results = cache(lambda index: results(index, downwards=False))


def is_noticed(index, downwards, expected):
    try:
        return not all(map(torch.equal, results(index, downwards), expected))
    except RuntimeError as error:
        return bool(re.search("under way|barrier|for ever", str(error)))


@pytest.mark.parametrize("index", range(len(WORKLOADS)))
def test_sound_kernels_give_the_same_bits_in_both_orders(index):
    assert all(map(torch.equal, results(index, downwards=True), sound_results(index)))


@pytest.mark.parametrize(("file", "line"), SYNCHRONISATIONS)
def test_taking_out_any_barrier_or_wait_is_noticed(file, line):
    expected = [sound_results(index) for index in range(len(WORKLOADS))]
    with emulated_gpu.without_line(file, line):
        assert any(
            is_noticed(index, downwards, sound)
            for index, sound in enumerate(expected)
            for downwards in (False, True)
        )


def test_there_are_barriers_and_waits_to_remove():
    assert len(SYNCHRONISATIONS) > 10


def test_a_read_past_the_end_of_a_tensor_is_reported():
    code = (
        "import torch, emulated_gpu, fusedformer as ff\n"
        "q, k = torch.randn(2, 1, 1, 9, 8).half()\n"
        "k = k.clone()\n"
        "k.untyped_storage().resize_(k.nbytes - 16)\n"
        "with ff.backend('cuda'): ff.attention(q, k, q)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=TESTS / "support", capture_output=True, text=True
    )
    assert "heap-buffer-overflow" in result.stderr
    assert "attention_forward" in result.stderr
