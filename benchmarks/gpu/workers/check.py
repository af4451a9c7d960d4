"""`python -m fusedformer check`, with each comparison as a case."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu.worker import Case, Failure, Worker
from fusedformer.cli.check import Check, checks


def run(worker: Worker, check: Check) -> None:
    share = check.run()
    if not share <= 1:
        raise Failure(f"the error is {share:.3g} times the tolerance")
    worker.note(share_of_tolerance=share)


def cases(worker: Worker) -> Iterator[Case]:
    for check in _stand_ins() if worker.rehearse else checks():
        if check.backend != "cpu":
            dtype = str(check.dtype).removeprefix("torch.") if check.dtype else None
            yield Case(
                ", ".join(filter(None, (check.label, dtype, check.op))),
                partial(run, worker, check),
                facts={"backend": check.backend, "op": check.op, "dtype": dtype},
            )


def _stand_ins() -> Iterator[Check]:
    """For a rehearsal: one dtype, and the CPU's kernels in place of those that need nvcc."""
    for check in checks():
        if check.dtype is torch.bfloat16 and check.label == "triton on cpu":
            yield check
        elif check.dtype is torch.bfloat16 and check.label == "cpu, baseline":
            yield from (check._replace(label=name, backend=name) for name in ("cuda", "cublas"))


if __name__ == "__main__":
    worker = Worker()
    worker.serve(cases(worker))
