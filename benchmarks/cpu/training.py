"""One bert-base classification step, forward and backward with dropout on, against PyTorch's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import typer
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForSequenceClassification

import fusedformer as ff
from benchmarks.common import MODEL, RESULTS, encoder_operations, save
from benchmarks.cpu import onednn
from fusedformer.cli.batches import sample_lengths, token_batch
from fusedformer.cli.timing import MultiplyAddLimit, race


def main(seed: int = 0, rounds: int = 5, output: Path = RESULTS / "training.json") -> None:
    stock, fused = (AutoModelForSequenceClassification.from_pretrained(MODEL) for _ in range(2))
    fused.load_state_dict(stock.state_dict())
    models = {
        "fusedformer": ff.fuse(fused),
        "Hugging Face SDPA": stock,
        onednn.NAME: onednn.copy_of(stock),
        "torch.compile": torch.compile(stock, dynamic=False),
    }
    workloads = {
        "16 sentence pairs": sample_lengths("pairs", 16, seed),
        "8 × 128 tokens": [128] * 8,
    }
    results = [measure(name, lengths, models, rounds) for name, lengths in workloads.items()]
    save(output, results, ["transformers"])

    table = Table("ms, MB saved", "real", *models)
    for row in results:
        ms, megabytes = row["ms"], row["saved_mb"]
        cells = [
            f"{ms[name]:.0f} ({ms[name] / ms['fusedformer']:.2f}×), {megabytes[name]}"
            for name in models
        ]
        table.add_row(row["workload"], f"{row['real_tokens']:.0%}", *cells)
    Console(width=120).print(table)


def measure(name: str, lengths: list[int], models: dict[str, Any], rounds: int) -> dict[str, Any]:
    batch = token_batch(lengths) | {"labels": torch.arange(len(lengths)) % 2}

    def step(model: Any) -> Callable[[], None]:
        def run() -> None:
            model.zero_grad()
            model(**batch).loss.backward()

        return run

    gradients = {}
    for peer in ("Hugging Face SDPA", "fusedformer", onednn.NAME):
        step(models[peer].eval())()
        gradients[peer] = {key: weight.grad for key, weight in models[peer].named_parameters()}
        torch.testing.assert_close(
            gradients[peer], gradients["Hugging Face SDPA"], rtol=1e-3, atol=1e-4
        )
    del gradients

    limit = MultiplyAddLimit()
    seconds = race(
        {peer: step(model.train()) for peer, model in models.items()} | {"limit": limit}, rounds
    )
    peak = limit.operations / seconds.pop("limit")
    return {
        "workload": name,
        "lengths": lengths,
        "real_tokens": round(batch["attention_mask"].float().mean().item(), 3),
        "floor_ms": round(3e3 * encoder_operations(models["fusedformer"].config, lengths) / peak),
        "ms": {peer: round(time * 1e3) for peer, time in seconds.items()},
        "saved_mb": {peer: saved_megabytes(model, batch) for peer, model in models.items()},
    }


def saved_megabytes(model: Any, batch: dict[str, torch.Tensor]) -> int:
    """What a forward keeps for backward, apart from the weights."""
    storages: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**batch).loss.backward()
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return round(sum(size for address, size in storages.items() if address not in weights) / 1e6)


if __name__ == "__main__":
    typer.run(main)
