"""Whether time and memory grow faster than the job, at ten times the batch or the length."""

from pathlib import Path
from typing import Any

import torch
import transformers
import typer

import fusedformer as ff
from benchmarks.common import RESULTS, encoder_operations, save
from fusedformer.cli.memory import peak_bytes
from fusedformer.cli.timing import race

USUAL = 8, 128


def main(output: Path = RESULTS / "scaling.json") -> None:
    config = transformers.BertConfig(num_hidden_layers=2, max_position_embeddings=10 * USUAL[1])
    model = ff.fuse(transformers.BertModel(config))
    shapes = {
        "usual": USUAL,
        "batch": (10 * USUAL[0], USUAL[1]),
        "length": (USUAL[0], 10 * USUAL[1]),
    }
    work = {name: encoder_operations(config, [n] * batch) for name, (batch, n) in shapes.items()}
    rows = []
    for trains in (False, True):
        model.train(trains)
        calls = {name: _step(model, torch.randint(1000, shape)) for name, shape in shapes.items()}
        with torch.set_grad_enabled(trains):
            seconds = race(calls, rounds=3)
            memory = {name: peak_bytes(call, model.device) for name, call in calls.items()}
        for name in ("batch", "length"):
            figures = {"arithmetic": work, "time": seconds, "memory": memory}
            growth = {what: round(of[name] / of["usual"], 1) for what, of in figures.items()}
            rows.append(
                {"pass": "training" if trains else "inference", "ten times the": name, **growth}
            )
            print(rows[-1])
    save(output, rows)


def _step(model: Any, ids: torch.Tensor) -> Any:
    def step() -> None:
        out = model(ids).last_hidden_state
        if model.training:
            torch.autograd.grad(out.sum(), list(model.encoder.parameters()))

    return step


if __name__ == "__main__":
    typer.run(main)
