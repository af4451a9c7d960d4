"""Hopper's products on such a card. The emulator tests which calls reach them."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

import eager
import fusedformer as ff
from conformance import arrange, conform
from fusedformer.backends import cuda_library

pytestmark = [
    pytest.mark.parametrize("device", ["cuda-gpu", "cuda-emulated-upwards"], indirect=True),
    pytest.mark.parametrize("dtype", ["bfloat16", "float16"], indirect=True),
]


@pytest.fixture
def expect_launches(device):
    if device == "cuda" and not cuda_library.runs_hopper_products(torch.device(device)):
        pytest.skip("needs a Hopper card, and its products built")

    @contextmanager
    def expect(count):
        if device == "cuda":
            with torch.profiler.profile() as profile:
                yield
            assert sum("hopper" in event.name for event in profile.events()) == count
        else:
            before = cuda_library.load().ff_emulator_hopper_launches()
            yield
            assert cuda_library.load().ff_emulator_hopper_launches() - before == count

    return expect


def check(randn, rows, width, hidden, layout="contiguous", bias=True, frozen=(), **options):
    w1, w2 = randn(hidden, width, scale=width**-0.5), randn(width, hidden, scale=hidden**-0.5)
    conform(
        partial(ff.feed_forward, **options),
        partial(eager.feed_forward, **options),
        *(randn(rows, width), arrange(w1, layout), randn(hidden) if bias else None),
        *(arrange(w2, layout), randn(width)),
        frozen=frozen,
    )


@pytest.mark.parametrize("activation", ["gelu", "relu"])
@pytest.mark.parametrize("sizes", [(65, 8, 8), (300, 200, 264)], ids=str)
@pytest.mark.parametrize("options", [{}, {"bias": False, "frozen": (3,)}], ids=["all", "least"])
def test_forward_and_backward(randn, expect_launches, activation, sizes, options):
    # Forward with and without gradients, and backward.
    with ff.hopper_products(), expect_launches(3):
        check(randn, *sizes, activation=activation, **options)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((64, 16, 16), {}),
        ((70, 12, 16), {}),
        ((70, 16, 12), {}),
        ((70, 16, 16), {"layout": "misaligned"}),
        ((70, 16, 16), {"layout": "transposed"}),
        ((70, 16, 16), {"activation": "silu"}),
        ((70, 16, 16), {"dropout_p": 0.1}),
    ],
    ids=str,
)
def test_other_calls_keep_the_general_kernel(randn, expect_launches, sizes, options):
    with ff.hopper_products(), expect_launches(0):
        check(randn, *sizes, **options)


def test_they_are_off_until_they_have_passed_on_a_card(randn, expect_launches):
    with expect_launches(3 * ff.backends.PASSED_ON_A_GPU["hopper_products"]):
        check(randn, 70, 16, 16)
