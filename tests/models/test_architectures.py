"""A sample of what `python -m benchmarks.cpu.architectures` compares."""

import json
import random

import pytest

from benchmarks.common import RESULTS
from benchmarks.cpu.architectures import LARGEST_DIFFERENCE, difference
from benchmarks.cpu.small_models import architectures, build

ROWS = json.loads((RESULTS / "architectures.json").read_text())["results"]
STABLE = [row["architecture"] for row in ROWS if "difference" in row and "instability" not in row]
SLOW = ("mimi", "sam_hq", "table-transformer")
SAMPLE = [
    pytest.param(kind, marks=[pytest.mark.exhaustive] * (kind in SLOW))
    for kind in random.Random(0).sample(STABLE, 16)
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", SAMPLE)
def test_an_architecture_gives_the_same_answers(kind):
    name = architectures().get(kind) or pytest.skip(f"this transformers has no {kind}")
    if (built := build(name)) is None:
        pytest.importorskip("timm", reason="some backbones are timm's")
    assert difference(*built) <= LARGEST_DIFFERENCE
