import os
from contextlib import ExitStack

import hypothesis
import pytest
import torch

import fusedformer as ff
from fusedformer.backends.cpu import extension
from fusedformer.ops.op import Op

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "25")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# name -> (backend, device, instruction set). A new backend joins the suite with a line here.
TARGETS = {
    "reference": ("reference", "cpu", None),
    **{f"cpu-{name}": ("cpu", "cpu", name) for name in extension.instruction_sets()},
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_reference(monkeypatch):
    """Fails the test if the reference runs in a kernel's place."""

    def refuse(op, *args):
        pytest.fail(f"{op.name} ran the reference")

    def guard(cls):
        monkeypatch.setattr(cls, "reference", refuse)
        monkeypatch.setattr(cls, "reference_backward", refuse)
        for subclass in cls.__subclasses__():
            guard(subclass)

    guard(Op)


@pytest.fixture(params=TARGETS)
def device(request):
    """Forces each backend and instruction set in turn, and gives the device that it serves."""
    backend, device, instruction_set = TARGETS[request.param]
    with ExitStack() as stack:
        stack.enter_context(ff.backend(backend))
        if instruction_set is not None:
            if not extension.instruction_sets()[instruction_set]:
                pytest.skip(f"this processor has no {instruction_set}")
            stack.enter_context(ff.instruction_set(instruction_set))
        if backend != "reference":
            request.getfixturevalue("no_reference")
        yield device


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def randn(device, dtype):
    return lambda *shape, scale=1.0: (torch.randn(shape) * scale).to(device, dtype)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
