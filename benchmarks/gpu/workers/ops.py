"""Times each op on every backend, and on PyTorch's own alternatives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusedformer as ff
from benchmarks.gpu import contenders
from benchmarks.gpu.results import Record
from benchmarks.gpu.worker import Case, Failure, Skip, Worker
from benchmarks.gpu.workers.answers import require_same
from benchmarks.gpu.workers.compiled import SECONDS_TO_COMPILE, compile_afresh
from benchmarks.gpu.workers.op_workloads import Problem, Workload, workloads
from benchmarks.gpu.workers.timing import measure_alone, warm_up
from fusedformer.backends import cuda_library
from fusedformer.ops.op import Op

Step = Callable[[], Sequence[Tensor]]

_SDPA_KERNELS = {
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
}
_PRODUCTS = ("linear", "qkv", "feed_forward")
_NEED_NVCC = ("cuda", "cublas")


def cases(worker: Worker) -> Iterator[Case]:
    for ceiling in (contenders.COPY, contenders.MATMUL):
        yield Case(ceiling, partial(_measure_ceiling, worker, ceiling))
    loads = list(workloads(worker.device, worker.rehearse))
    # The backend table needs only the first lot.
    for names, seconds in ((_quick_contenders, 60), (_compiled_contenders, SECONDS_TO_COMPILE)):
        for load in loads:
            for name in names(load, worker):
                facts = {"workload": load.name, "contender": name, "op": load.op}
                run = partial(_measure, worker, load, name)
                yield Case(f"{load.name}: {name}", run, seconds, facts)


def _quick_contenders(load: Workload, worker: Worker) -> Iterator[str]:
    yield from (name for name in contenders.BACKENDS if name != "cublas" or load.op in _PRODUCTS)
    yield contenders.EAGER


def _compiled_contenders(load: Workload, worker: Worker) -> Iterator[str]:
    if load.op == "attention":  # cuDNN, too, builds its kernel at the first call
        yield from _SDPA_KERNELS
        if load.is_headline or load.is_causal:
            yield contenders.FLEX
    elif load.is_headline:
        yield "torch.compile"


def _measure_ceiling(worker: Worker, ceiling: str) -> Record:
    side = 8 if worker.rehearse else 8192
    source = torch.randn(4, side, side, device=worker.device)
    target, square = torch.empty_like(source), source[0].bfloat16()
    if ceiling == contenders.COPY:
        call, work = partial(target.copy_, source), {"bytes_moved": 2 * source.nbytes}
    else:
        call, work = partial(torch.mm, square, square), {"operations": 2 * side**3}
    warm_up(call, worker.device)
    return work | measure_alone(worker, call)


def _measure(worker: Worker, load: Workload, name: str) -> Record:
    if name in _NEED_NVCC and not worker.rehearse and (reason := cuda_library.absence()):
        worker.note(is_missing=True)
        raise Failure(f"there is no {name} backend: {reason}")
    torch.manual_seed(0)
    problem = load.make()
    step = _step(_function(name, load, problem, worker.rehearse), problem.inputs, load.training)
    if not load.training:
        worker.note(bytes_moved=problem.bytes_moved, operations=problem.operations)
    with _setting(name, worker.rehearse):
        if name == "torch":
            worker.note(entry=_table_entry(step))
        try:
            found = warm_up(step, worker.device)
        except RuntimeError as error:
            if name in _SDPA_KERNELS or "cannot serve" in str(error):
                raise Skip(error) from None
            raise
        if name in contenders.OURS:
            worker.note(share_of_tolerance=_compare(found, problem, load.training))
        del found
        return measure_alone(worker, step)


def _function(name: str, load: Workload, problem: Problem, rehearse: bool) -> Callable[..., Any]:
    if name in contenders.OURS:
        return problem.fused
    if name in contenders.COMPILED:
        return compile_afresh(problem.eager, contenders.COMPILED[name], rehearse)
    if name != contenders.FLEX:
        return problem.eager
    query, mask = problem.inputs[0], None
    if load.is_causal:
        length = query.shape[2]
        mask = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, length, length, query.device)
    return partial(compile_afresh(flex_attention, "default", rehearse), block_mask=mask)


def _setting(name: str, rehearse: bool) -> AbstractContextManager[Any]:
    if name in contenders.BACKENDS:
        return ff.backend("cpu" if rehearse and name in _NEED_NVCC else name)
    if name in _SDPA_KERNELS:
        return sdpa_kernel(_SDPA_KERNELS[name])
    return nullcontext()


def _step(function: Callable[..., Any], inputs: list[Tensor], training: bool) -> Step:
    """A call that gives the outputs, and in training the inputs' gradients too."""
    leaves = [x.detach().requires_grad_(training) for x in inputs]
    incoming: list[Tensor] = []

    def step() -> Sequence[Tensor]:
        out = function(*leaves)
        outputs = [out] if isinstance(out, Tensor) else list(out)
        if not training:
            return outputs
        if not incoming:
            incoming.extend(map(_same_noise_in_any_dtype, outputs))
        return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, leaves, incoming)]

    return step


def _same_noise_in_any_dtype(like: Tensor) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(1)
    return torch.randn(like.shape, generator=generator, device=like.device).bfloat16().to(like)


def _compare(found: Sequence[Tensor], problem: Problem, training: bool) -> float:
    wider = torch.float64 if problem.inputs[0].dtype is torch.float32 else torch.float32
    unfused = _step(problem.eager, problem.inputs, training)()
    exact = _step(problem.eager, [x.to(wider) for x in problem.inputs], training)()
    return require_same(found, unfused, exact)


def _table_entry(step: Step) -> tuple[str, str]:
    """The (op, kind) under which the library looks this call up."""
    entries, run = [], Op.run

    def observed(op: Op, *args: Any) -> Any:
        entries.append(op.table_entry(args))
        return run(op, *args)

    with patch.object(Op, "run", observed):
        step()
    return entries[0]


if __name__ == "__main__":
    worker = Worker()
    worker.serve(cases(worker))
