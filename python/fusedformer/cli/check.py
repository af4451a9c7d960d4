import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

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
from fusedformer.models.graphs import cache as graphs
from fusedformer.ops.qkv import qkv
from fusedformer.ops.rotary import rotary
from fusedformer.reference.tolerance import share_of_tolerance

Setting = Callable[[], AbstractContextManager[Any]]

_FAIL = "[bold red]FAIL[/]"
_PRODUCTS = ("linear", "qkv", "feed_forward")


def _dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Hopper has other kernels for attention without a mask or bias."""
    return ff.attention(q, k, v, mask > 0, 0.1) + ff.attention(q, k, v, None, 0.1)


def _packed(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    offsets = torch.tensor([0, 3, 140], device=q.device)
    options: dict[str, Any] = {"is_causal": True, "enable_gqa": True, "window_size": (70, -1)}
    attend = partial(ff.varlen_attention, q, k, v, offsets, offsets, 137, 137, **options)
    return attend(relative_bias=bias) + attend()


def _both_feed_forwards(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    plain = ff.feed_forward(x, w1, b1, w2, b2)
    return plain + ff.feed_forward(x, w1, b1, w2, b2, "gelu_tanh", dropout_p=0.1)


def _loss(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    target = torch.arange(len(x), device=x.device) * 7 % len(weight)
    return ff.linear_cross_entropy(
        x, weight, target, linear_bias=bias, ignore_index=7, label_smoothing=0.1
    )


# name -> (function, shapes of its inputs). The sizes cross a tile's edge, and fill no last tile.
CASES: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "softmax": (
        lambda x, mask: ff.softmax(x, mask=mask, scale=0.5, dropout_p=0.1),
        [(2, 9, 203), (9, 203)],
    ),
    "attention": (
        _dense,
        [(2, 1, 131, 64), (2, 1, 150, 64), (2, 1, 150, 64), (2, 1, 1, 150)],
    ),
    "varlen_attention": (_packed, [(140, 2, 32), (140, 1, 32), (140, 1, 32), (2, 273)]),
    "add_layer_norm": (
        partial(ff.add_layer_norm, dropout_p=0.1),
        [(37, 768), (37, 768), (768,), (768,)],
    ),
    "add_rms_norm": (ff.add_rms_norm, [(37, 100), (37, 100), (100,)]),
    "rotary": (
        lambda x, angles, weight: rotary(x, angles.detach(), angles.detach().flip(1), weight),
        [(2, 9, 192), (1, 9, 64), (64,)],
    ),
    "linear": (partial(ff.linear, activation="gelu"), [(140, 200), (152, 200), (152,)]),
    "qkv": (lambda *args: torch.cat(list(qkv(*args)), 1), [(19, 96), *[(144, 96), (144,)] * 3]),
    "feed_forward": (
        _both_feed_forwards,
        [(140, 96), (272, 96), (272,), (96, 272), (96,)],
    ),
    "linear_cross_entropy": (_loss, [(19, 32), (331, 32), (331,)]),
}


class Check(NamedTuple):
    label: str
    backend: str
    dtype: torch.dtype | None
    op: str
    # Gives the error as a share of the tolerance.
    run: Callable[[], float]


def check() -> None:
    """Compare every backend on this machine with the reference, forward and backward."""
    messages, console = Console(stderr=True, markup=False), Console(width=120)
    rows: dict[tuple[str, torch.dtype | None], dict[str, str]] = defaultdict(dict)
    others, failures = [], 0
    for item in track(list(checks()), "Checking", console=messages, transient=True):
        try:
            share = item.run()
        except Exception as error:  # one kernel that cannot compile should not hide the rest
            messages.print(f"{item.label}, {item.op}: {type(error).__name__}: {error}")
            share = math.nan
        failures += not share <= 1
        if item.op in CASES:
            rows[item.label, item.dtype][item.op] = f"{share:.2f}" if share <= 1 else _FAIL
        else:
            others.append(f"{item.label}: {'passed' if share <= 1 else _FAIL}")
    names = [name.replace("_", "\n") for name in CASES]
    caption = "error / tolerance: 1 or less passes"
    table = Table("backend", "dtype", *names, box=None, pad_edge=False, caption=caption)
    for (label, dtype), cells in rows.items():
        table.add_row(label, str(dtype).removeprefix("torch."), *(cells.get(x, "-") for x in CASES))
    console.print(table, *others, sep="\n")
    console.print(f"{failures} checks failed" if failures else "All checks passed")
    raise typer.Exit(1 if failures else 0)


def checks() -> Iterator[Check]:
    for device in devices():
        if device.type == "cuda" and (problem := _library_problem(device)):
            yield Check(f"cuda on {device}", "cuda", None, "library", partial(_raise, problem))
        for (label, backend, setting), dtype, op in product(
            _targets(device), backends.DTYPES, CASES
        ):
            forced = "cuda" if backend == "hopper" else backend
            is_distinct = backend not in ("cublas", "hopper") or op in _PRODUCTS
            is_distinct |= backend == "hopper" and op.endswith("attention")
            if is_distinct and forced in backends.serving(op, device, dtype):
                run = partial(_share_of_tolerance, op, forced, device, dtype)
                yield Check(label, backend, dtype, op, partial(_under, setting, run))
        if graphs.Recorder.serves(device):
            yield Check(
                f"CUDA graphs on {device}", "cuda", None, "graphs", partial(_graphs, device)
            )


def _library_problem(device: torch.device) -> str | None:
    """Why a library that was built cannot run on a card that it is meant for."""
    capability = torch.cuda.get_device_capability(device)
    if cuda_library.path is None or capability < (7, 5):
        return None
    return cuda_library.problem(device.index, capability >= (8, 0))


def _raise(problem: str) -> float:
    raise RuntimeError(f"the CUDA library, {cuda_library.description()}, cannot run: {problem}")


def _graphs(device: torch.device) -> float:
    return 0.0 if all(replays_exactly(device, dtype) for dtype in backends.DTYPES) else math.inf


def _under(setting: Setting, run: Callable[[], float]) -> float:
    with setting():
        return run()


def _targets(device: torch.device) -> Iterator[tuple[str, str, Setting]]:
    """Our own kernels. "torch" has other dropout masks than the reference."""
    for backend in backends.serving("softmax", device, torch.float32):
        if backend == "cpu":
            for name, supported in extension.instruction_sets().items():
                if supported:
                    yield f"cpu, {name}", backend, partial(ff.instruction_set, name)
        elif backend != backends.TORCH:
            yield f"{backend} on {device}", backend, partial(ff.hopper_products, False)
        if backend == "cuda" and cuda_library.runs_hopper_products(device):
            yield f"Hopper on {device}", "hopper", ff.hopper_products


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

    exact = results("reference", torch.float64)
    return share_of_tolerance(results(backend, dtype), results("reference", dtype), exact)
