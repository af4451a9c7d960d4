"""Comparing a GPU kernel with PyTorch the first time that a process uses it."""

import threading
import warnings
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.ops.samples import Sample, filled
from fusedformer.reference.gradients import differentiate
from fusedformer.reference.tolerance import share_of_tolerance

# This looks for faults, and a false alarm costs speed. The tests hold kernels to the rule itself.
_SLACK = 4
# TF32 drops 13 bits of each factor.
_TF32_SLACK = _SLACK << 13


class Use(NamedTuple):
    op: str
    backend: str
    device: torch.device
    dtype: torch.dtype
    needs_gradients: bool
    uses_hopper: bool


verdicts: dict[Use, bool] = {}
_warned: set[tuple[str, str, torch.device]] = set()
_lock = threading.Lock()


def is_sound(op: Any, use: Use, sample: Sample) -> bool:
    """False also while the comparison cannot be made, which is then tried at a later call."""
    if use.device.type == "cuda" and not torch.cuda.is_available():
        return True  # a graph is being traced for another machine
    if use not in verdicts and not _may_synchronise(use.device):
        return False
    with _lock:
        if use not in verdicts:
            try:
                share = _on_a_new_thread(_share_of_tolerance, op, use, sample)
                fault = (
                    None if share <= _slack(use) else f"an error {share:.3g} times the tolerance"
                )
            except torch.OutOfMemoryError:
                return False
            except Exception as error:
                fault = f"{type(error).__name__}: {error}"
            _record(use, fault)
    return verdicts[use]


def _may_synchronise(device: torch.device) -> bool:
    return device.type != "cuda" or not (
        torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode()
    )


def _on_a_new_thread(function: Any, *args: Any) -> Any:
    """There no mode, tracer, autocast, checkpoint or profiler of the caller's is active."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="fusedformer first use").start()
    return future.result()


def _slack(use: Use) -> int:
    is_tf32 = use.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _TF32_SLACK if is_tf32 else _SLACK


def _record(use: Use, fault: str | None) -> None:
    verdicts[use] = fault is None
    if fault is None:
        verdicts.setdefault(use._replace(needs_gradients=False), True)
    elif (key := (use.op, use.backend, use.device)) not in _warned:
        _warned.add(key)
        is_card = use.device.type == "cuda"
        card = torch.cuda.get_device_name(use.device) if is_card else str(use.device)
        warnings.warn(
            f"fusedformer's {use.backend} kernel for {use.op} in {use.dtype} failed its check on "
            f"{card}, with {fault}. The next backend serves instead; "
            "`python -m fusedformer check` tells more.",
            stacklevel=2,
        )


@torch.no_grad()
def _share_of_tolerance(op: Any, use: Use, sample: Sample) -> float:
    """The reference runs on the CPU, so that the card loads no other kernels. Autograd is left out
    for the card, because the caller may be its thread for that device."""
    generator = torch.Generator().manual_seed(0)
    inputs = [x and filled(x, generator) for x in sample.operands]
    needs = [use.needs_gradients and x is not None and x.needs_gradient for x in sample.operands]
    needs[0] = use.needs_gradients
    options, kernels = sample.options, backends.kernels(use.backend)

    on_card = tuple(None if x is None else x.to(use.device) for x in inputs)
    results = op.forward(kernels, any(needs), *on_card, *options)
    outputs = results[: op.differentiable]
    incoming = torch.randn(outputs[0].shape, generator=generator, device="cpu").to(outputs[0].dtype)
    others = [None] * (len(outputs) - 1)
    grads: Any = ()
    if any(needs):
        saved = op.save(on_card, results)
        grads = op.backward(kernels, needs, [incoming.to(use.device), *others], saved, *options)

    eager, exact = (
        _by_reference(op, [_converted(x, dtype) for x in (incoming, *inputs)], options, needs)
        for dtype in (None, torch.float64)
    )
    wanted = [grad for grad, need in zip(grads, needs, strict=False) if need]
    actual = [*outputs[: op.outputs], *wanted]
    actual = [x.cpu().sum_to_size(y.shape) for x, y in zip(actual, exact, strict=True)]
    return share_of_tolerance(actual, eager, exact)


def _converted(x: Any, dtype: torch.dtype | None) -> Any:
    return x.to(dtype, copy=True) if x is not None and x.is_floating_point() else x


def _by_reference(op: Any, tensors: list[Any], options: Any, needs: list[bool]) -> list[Tensor]:
    incoming, *inputs = tensors
    wanted = [x.requires_grad_() for x, need in zip(inputs, needs, strict=True) if need]
    outputs = op.reference(*inputs, *options)[: op.outputs]
    if not wanted:
        return list(outputs)
    grads = differentiate(lambda *x: op.reference(*x, *options), inputs, needs, [incoming])
    grads = [grad for grad, need in zip(grads, needs, strict=True) if need]
    return [*outputs, *(0 * x if g is None else g for x, g in zip(wanted, grads, strict=True))]
