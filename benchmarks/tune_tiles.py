"""Regenerates this card's section of the Triton backend's table of tile sizes.

Each entry is improved one setting at a time, from its present value. A candidate must run the
hungriest features too, and give the reference's answer. Check the new table with
tests/triton_backend/test_compilation.py before you commit it.
"""

import json
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

import fusedformer as ff
from fusedformer.triton import tiles
from fusedformer.triton.launch import card
from gpu_timing import milliseconds

Entry = list[int] | None
Work = Callable[[], list[Tensor]]

# The choices for each of Tiles' fields.
CHOICES = ((16, 32, 64, 128), (16, 32, 64, 128, 256), (4, 8), (1, 2, 3, 4), (32, 64, 128))
FIRST_PRODUCT = [64, 64, 4, 2, 32]
# A smaller gain is within the noise.
WORTH_CHANGING = 0.97


def main(
    only: str = "half",
    minutes: float = 8,
    device: str = "cuda",
    tiny: bool = False,
    output: Path = tiles.PATH,
) -> None:
    """`only` is a regular expression for entries. No candidate is started after `minutes`."""
    section = tiles.TABLE[card(torch.empty(0, device=device).device).architecture]
    deadline = time.monotonic() + 60 * minutes
    # The commonest entries first, in case time runs out.
    for name in sorted(
        filter(re.compile(only).search, section),
        key=lambda name: int("0" + re.sub(r".*\D", "", name)),
    ):
        if time.monotonic() > deadline:
            print(f"{name}: not reached")
            continue
        before = section[name]
        section[name] = tune(section, name, device, tiny, deadline)
        print(f"{name}: {before} -> {section[name]}", flush=True)
        text = json.dumps(tiles.TABLE, indent=1)
        output.write_text(
            re.sub(r"\[[^\]]*\]", lambda row: json.dumps(json.loads(row[0])), text) + "\n"
        )


def tune(section: dict[str, Entry], name: str, device: str, tiny: bool, deadline: float) -> Entry:
    timed, hungriest = workloads(name, device, tiny)
    with ff.backend("reference"):
        expected = hungriest()

    def measure(entry: Entry, to_beat: float = torch.inf) -> float:
        section[name] = entry
        try:
            with ff.backend("triton"):
                duration = milliseconds(timed, device)
                if duration < to_beat:
                    for found, wanted in zip(hungriest(), expected, strict=True):
                        torch.testing.assert_close(
                            found, wanted, rtol=0, atol=0.05 * wanted.abs().max().item()
                        )
        except Exception as error:  # such as too little shared memory
            print(f"  {entry}: {type(error).__name__}")
            return torch.inf
        return duration

    best = section[name]
    fastest, tried = measure(best), [best]
    while time.monotonic() < deadline and (
        untried := [x for x in neighbours(name, best) if x not in tried]
    ):
        tried.append(untried[0])
        if (duration := measure(untried[0], fastest * WORTH_CHANGING)) < fastest * WORTH_CHANGING:
            best, fastest = untried[0], duration
        if tiny:
            break
    return best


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
    typer.run(main)
