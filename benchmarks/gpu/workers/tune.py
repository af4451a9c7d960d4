"""Looks for better tile sizes in this card's section of the Triton backend's table.

Each entry is a case, and is improved one setting at a time from its present value. A candidate must
run the hungriest features too, and give the reference's answer.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusedformer as ff
from benchmarks.gpu.worker import Case, Worker, probe_cuda
from benchmarks.gpu.workers.timing import milliseconds, wait_to_time
from fusedformer.triton import tiles
from fusedformer.triton.launch import card

Entry = list[int] | None
Work = Callable[[], list[Tensor]]

# The choices for each of Tiles' fields.
CHOICES = ((16, 32, 64, 128), (16, 32, 64, 128, 256), (4, 8), (1, 2, 3, 4), (32, 64, 128))
FIRST_PRODUCT = [64, 64, 4, 2, 32]
# A smaller gain is within the noise.
WORTH_CHANGING = 0.97


def cases(worker: Worker) -> Iterator[Case]:
    architecture = card(torch.empty(0, device=worker.device).device).architecture
    section = tiles.TABLE[architecture]
    wanted = "(forward half 64|linear half)$" if worker.rehearse else "half"
    # The commonest entries first, in case time runs out.
    for name in sorted(filter(re.compile(wanted).search, section), key=_head_size):
        facts = {"architecture": architecture, "before": section[name]}
        yield Case(name, partial(tune, worker, section, name), facts=facts)


def _head_size(name: str) -> int:
    last = name.split()[-1]
    return int(last) if last.isdigit() else 0


def tune(worker: Worker, section: dict[str, Entry], name: str) -> None:
    """Notes each gain as it is found, so that running out of time loses none."""
    timed, hungriest = workloads(name, worker.device, worker.rehearse)
    with ff.backend("reference"):
        expected = hungriest()

    def measure(entry: Entry) -> float:
        section[name] = entry
        with ff.backend("triton"):
            for found, wanted in zip(hungriest(), expected, strict=True):
                atol = 0.05 * wanted.abs().max().item()
                torch.testing.assert_close(found, wanted, rtol=0, atol=atol)
            timed()  # compiles
            wait_to_time(worker)
            return milliseconds(timed, worker.device)

    best = before = section[name]
    try:
        fastest, tried = measure(best), [best]
        worker.note(before_ms=fastest, best=best, best_ms=fastest)
        while untried := [x for x in neighbours(name, best) if x not in tried]:
            tried.append(candidate := untried[0])
            worker.wait_to_prepare()
            try:
                duration = measure(candidate)
            except Exception as error:  # such as too little shared memory
                print(f"{candidate}: {type(error).__name__}")
                probe_cuda()
                duration = torch.inf
            if duration < fastest * WORTH_CHANGING:
                best, fastest = candidate, duration
                worker.note(best=best, best_ms=fastest)
            if worker.rehearse:
                break
    finally:
        section[name] = before  # the next entry is tuned beside what the table holds


def neighbours(name: str, entry: Entry) -> Iterator[Entry]:
    if entry is None:
        yield FIRST_PRODUCT
        return
    for field, value in enumerate(entry):
        choices = CHOICES[field]
        for other in choices:
            if abs(choices.index(other) - choices.index(value)) == 1:
                candidate = [*entry[:field], other, *entry[field + 1 :]]
                if name.startswith("attention_bias") and field < 2:
                    candidate[:2] = other, other  # its diagonals need square tiles
                yield candidate
    if not name.startswith("attention"):
        yield None


def workloads(name: str, device: str, tiny: bool) -> tuple[Work, Work]:
    """What to time for an entry, and its use that takes the most shared memory."""
    kernel, precision, *head_size = name.split()
    dtype = torch.bfloat16 if precision == "half" else torch.float32

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=device) * scale).to(dtype).requires_grad_()

    def run(function: Any, *inputs: Any, backward: bool) -> list[Tensor]:
        with torch.set_grad_enabled(backward):
            out = function(*inputs)
        return list(torch.autograd.grad(out, inputs, out.detach())) if backward else [out]

    if head_size:
        samples, heads, length = (1, 1, 20) if tiny else (8, 16, 1024)
        queries = 1 if kernel == "attention_decode" else length
        q, k, v = (random(samples, heads, n, int(head_size[0])) for n in (queries, length, length))
        bias = torch.randn(1, heads, queries, length, device=device, requires_grad=True)
        plain = partial(
            run,
            ff.attention,
            q,
            k,
            v,
            backward=kernel not in ("attention_forward", "attention_decode"),
        )
        return partial(plain, bias) if kernel == "attention_bias" else plain, partial(plain, bias)

    rows, width = (8, 16) if tiny else (8192, 768)
    x, w1, w2 = (
        random(rows, width),
        random(4 * width, width, scale=0.03),
        random(width, 4 * width, scale=0.03),
    )

    def block(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
        return ff.feed_forward(x, w1, None, w2, None, up=w1 if kernel == "gated" else None)

    work = partial(run, block, x, w1, w2, backward=kernel == "hidden_backward")
    return work, work


if __name__ == "__main__":
    worker = Worker()
    worker.serve(cases(worker))
