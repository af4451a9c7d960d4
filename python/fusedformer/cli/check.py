from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor

import fusedformer as ff
from fusedformer import backends
from fusedformer.backends import cuda_library
from fusedformer.backends.cpu import extension
from fusedformer.cli.check_graphs import replays_exactly
from fusedformer.cli.info import devices
from fusedformer.models import graphs
from fusedformer.ops.qkv import qkv
from fusedformer.reference.tolerance import largest_error, tolerance


def _packed(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    offsets = torch.tensor([0, 3, 140], device=q.device)
    return ff.varlen_attention(
        q, k, v, offsets, offsets, 137, 137, is_causal=True, enable_gqa=True, relative_bias=bias
    )


def _both_feed_forwards(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """Only the one without dropout can use Hopper's products."""
    plain = ff.feed_forward(x, w1, b1, w2, b2)
    return plain + ff.feed_forward(x, w1, b1, w2, b2, "gelu_tanh", dropout_p=0.1)


# name -> (function, shapes of its inputs). The sizes cross a tile's edge, and fill no last tile.
CASES: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "softmax": (
        lambda x, mask: ff.softmax(x, mask=mask, scale=0.5, dropout_p=0.1),
        [(2, 9, 203), (9, 203)],
    ),
    "attention": (
        lambda q, k, v, mask: ff.attention(q, k, v, mask > 0, 0.1),
        [(2, 1, 131, 64), (2, 1, 150, 64), (2, 1, 150, 64), (2, 1, 1, 150)],
    ),
    "varlen_attention": (_packed, [(140, 2, 32), (140, 1, 32), (140, 1, 32), (2, 273)]),
    "add_layer_norm": (
        partial(ff.add_layer_norm, dropout_p=0.1),
        [(37, 768), (37, 768), (768,), (768,)],
    ),
    "add_rms_norm": (ff.add_rms_norm, [(37, 100), (37, 100), (100,)]),
    "linear": (partial(ff.linear, activation="gelu"), [(140, 200), (152, 200), (152,)]),
    "qkv": (lambda *args: torch.cat(list(qkv(*args)), 1), [(19, 96), *[(144, 96), (144,)] * 3]),
    "feed_forward": (
        _both_feed_forwards,
        [(140, 96), (272, 96), (272,), (96, 272), (96,)],
    ),
}


def check() -> None:
    """Compare every backend on this machine with the reference, forward and backward."""
    messages = Console(stderr=True, markup=False)
    rows = [(target, dtype) for target in _targets() for dtype in backends.DTYPES]
    names = [name.replace("_", "\n", 1) for name in CASES]
    table = Table(
        "backend",
        "dtype",
        *names,
        box=None,
        pad_edge=False,
        caption="error / tolerance: 1 or less passes",
    )
    failures = 0
    for (label, backend, device, context), dtype in track(
        rows, "Checking", console=messages, transient=True
    ):
        cells = []
        for name in CASES:
            if backend not in backends.serving(name, device, dtype):
                cells.append("-")
                continue
            try:
                with context():
                    share = _share_of_tolerance(name, backend, device, dtype)
            except Exception as error:  # one kernel that cannot compile should not hide the rest
                messages.print(f"{label}, {dtype}, {name}: {type(error).__name__}: {error}")
                share = torch.nan
            failures += not share <= 1
            cells.append(f"{share:.2f}" if share <= 1 else "[bold red]FAIL")
        table.add_row(label, str(dtype).removeprefix("torch."), *cells)
    console = Console(width=110)
    console.print(table)
    for device in filter(graphs.Recorder.serves, devices()):
        try:
            passed = all(replays_exactly(device, dtype) for dtype in backends.DTYPES)
        except Exception as error:
            messages.print(f"CUDA graphs on {device}: {type(error).__name__}: {error}")
            passed = False
        failures += not passed
        console.print(f"CUDA graphs on {device}: {'exact' if passed else '[bold red]FAIL'}")
    console.print(f"{failures} checks failed" if failures else "All checks passed")
    raise typer.Exit(1 if failures else 0)


def _targets() -> Iterator[
    tuple[str, str, torch.device, Callable[[], AbstractContextManager[Any]]]
]:
    for device in devices():
        for backend in backends.serving("softmax", device, torch.float32):
            if backend != "cpu":
                yield f"{backend} on {device}", backend, device, nullcontext
                if backend == "cuda" and cuda_library.runs_hopper_products(device):
                    yield f"Hopper on {device}", backend, device, ff.hopper_products
                continue
            for name, supported in extension.instruction_sets().items():
                if supported:
                    yield f"cpu, {name}", backend, device, partial(ff.instruction_set, name)


def _share_of_tolerance(name: str, backend: str, device: torch.device, dtype: torch.dtype) -> float:
    """The worst over the output and the gradients."""
    function, shapes = CASES[name]
    torch.manual_seed(0)
    inputs = [
        (torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) == 2 else 1)).to(device, dtype)
        for shape in shapes
    ]

    def results(backend: str, precision: torch.dtype) -> list[Tensor]:
        leaves = [x.detach().to(precision).requires_grad_() for x in inputs]
        torch.manual_seed(1)
        with ff.backend(backend):
            out = function(*leaves)
            grad = torch.randn(out.shape).to(device, dtype).to(precision)
            return [out.detach(), *torch.autograd.grad(out, leaves, grad, materialize_grads=True)]

    found = zip(
        results(backend, dtype),
        results("reference", dtype),
        results("reference", torch.float64),
        strict=True,
    )
    shares = [
        largest_error(actual, exact) / max(tolerance(eager, exact), 1e-300)
        for actual, eager, exact in found
    ]
    return torch.tensor(shares).max().item()  # which, unlike max(), keeps a NaN
