import gc
import os
from contextlib import ExitStack
from importlib.metadata import version
from importlib.util import find_spec

import hypothesis
import pytest
import torch
from hypothesis.internal.conjecture import providers

HAS_TRITON, HAS_GPU = find_spec("triton") is not None, torch.cuda.is_available()
if HAS_TRITON and not HAS_GPU:
    import interpreter  # noqa: F401 (before anything else imports Triton)

import eager  # noqa: E402
import emulated_gpu  # noqa: E402
import fusedformer as ff  # noqa: E402
import torchscript  # noqa: E402
from fusedformer import backends  # noqa: E402
from fusedformer.backends import cuda_library, torch_ops  # noqa: E402
from fusedformer.backends.cpu import extension  # noqa: E402
from fusedformer.ops.op import Op  # noqa: E402

if version("transformers").startswith("5.17."):
    torch.jit.script = torchscript.script  # which its DeBERTa calls, and torch 2.16 has dropped

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "15")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# It would also draw the literals of whichever of our modules a process happens to have imported.
providers._get_local_constants = lambda: providers._local_constants

# name -> (backend, device, instruction set). A new backend joins the suite with a line here.
TARGETS = {
    "reference": ("reference", "cpu", None),
    **{f"cpu-{name}": ("cpu", "cpu", name) for name in extension.instruction_sets()},
    "torch-cpu": ("torch", "cpu", None),
    "torch-gpu": ("torch", "cuda", None),
    "triton-interpreted": ("triton", "cpu", None),
    "triton-gpu": ("triton", "cuda", None),
    "cuda-gpu": ("cuda", "cuda", None),
    "cublas-gpu": ("cublas", "cuda", None),
    "cuda-emulated-upwards": ("cuda", "cpu", None),
    "cuda-emulated-downwards": ("cuda", "cpu", None),
}


def _is_exhaustive(item):
    """Triton's interpreter would take half of the ops' time. Each kernel has one source for all
    dtypes, so float32 tries its logic, and the tests of every op its casts."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    dtypes = ["float32", "bfloat16"] if item.path.name == "test_every_op.py" else ["float32"]
    return given.get("device") == "triton-interpreted" and (
        given.get("dtype", "float32") not in dtypes or item.get_closest_marker("slow_to_interpret")
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The emulator takes the place of the CUDA library, so its tests have a run of their own."""
    for item in filter(_is_exhaustive, items):
        item.add_marker("exhaustive")
    others = [item for item in items if ("emulated" in item.nodeid) != emulated_gpu.IS_LOADED]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if ("emulated" in item.nodeid) == emulated_gpu.IS_LOADED]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would spend a second on the libraries and the tests


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings would report a leak


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fuses_even_few_logits(monkeypatch):
    monkeypatch.setattr("fusedformer.ops.cross_entropy._LEAST_LOGITS", {})


@pytest.fixture
def no_reference(monkeypatch):
    """Fails the test if the reference, or torch, runs in a kernel's place."""

    def refuse(op, *args):
        pytest.fail(f"{op.name} ran the reference")

    def guard(cls):
        if backends.forced != "torch":
            monkeypatch.setattr(cls, "on_torch", refuse)
        monkeypatch.setattr(cls, "reference", refuse)
        monkeypatch.setattr(cls, "reference_backward", refuse)
        for subclass in cls.__subclasses__():
            guard(subclass)

    guard(Op)


@pytest.fixture(params=TARGETS)
def device(request, monkeypatch):
    """Forces each backend and instruction set in turn, and gives the device that it serves."""
    backend, device, instruction_set = TARGETS[request.param]
    if device == "cuda" and not HAS_GPU:
        pytest.skip("needs a GPU")
    if request.param == "triton-interpreted" and (HAS_GPU or not HAS_TRITON):
        pytest.skip("needs Triton, and no GPU")
    if request.param in ("cuda-gpu", "cublas-gpu") and cuda_library.absence():
        pytest.skip(cuda_library.absence())
    if (
        backend in ("triton", "cuda")
        and device == "cpu"
        and request.node.get_closest_marker("heavy")
    ):
        pytest.skip("too slow without a GPU")
    if request.param == "torch-gpu":  # whose masks would depend on the dtype and the layout
        monkeypatch.setattr(torch_ops, "dropout", eager.dropout)
    with ExitStack() as stack:
        if "emulated" in request.param:
            emulated_gpu.run_threads(downwards=request.param.endswith("downwards"))
            stack.enter_context(emulated_gpu.as_hopper(request.param.endswith("upwards")))
        if request.param == "cublas-gpu":  # so that a Hopper card runs the general kernels too
            stack.enter_context(ff.hopper_products(False))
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
