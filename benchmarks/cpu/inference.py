"""bert-base inference against the peers and the machine's limit."""

from pathlib import Path
from typing import Any

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from transformers import AutoConfig

from benchmarks.common import MODEL, RESULTS, encoder_operations, save
from benchmarks.cpu import peers
from fusedformer.cli.batches import inference_workloads, token_batch
from fusedformer.cli.timing import MultiplyAddLimit, race

# Far above float32 rounding through twelve layers, and far below any lower precision's.
AGREEMENT = 1e-3


def main(
    seed: int = 0,
    rounds: int = 5,
    exports: Path = Path("build/peers"),
    output: Path = RESULTS / "inference.json",
) -> None:
    runners = peers.load_all(exports)
    results = [
        measure(name, lengths, runners, rounds)
        for name, lengths in track(inference_workloads(seed).items(), "Timing", auto_refresh=False)
    ]
    save(output, results, peers.PACKAGES)

    table = Table("ms", "real", "of limit", *runners)
    for row in results:
        times = [f"{ms:.1f} ({ms / row['ms']['fusedformer']:.2f}×)" for ms in row["ms"].values()]
        table.add_row(
            row["workload"], f"{row['real_tokens']:.0%}", f"{row['share_of_limit']:.0%}", *times
        )
    Console(width=190).print(table)


@torch.inference_mode()
def measure(
    name: str, lengths: list[int], runners: dict[str, dict[str, peers.Runner]], rounds: int
) -> dict[str, Any]:
    batch = token_batch(lengths)
    real = batch["attention_mask"].bool()
    best = {peer: peers.fastest(settings, batch) for peer, settings in runners.items()}
    calls = {peer: call for peer, (_, call) in best.items()}
    expected = calls["Hugging Face SDPA"]()[real]
    differences = {
        peer: (torch.as_tensor(call())[real] - expected).abs().max().item()
        for peer, call in calls.items()
    }
    if not all(difference < AGREEMENT for difference in differences.values()):
        raise SystemExit(f"{name}: the outputs do not agree: {differences}")

    limit = MultiplyAddLimit()
    seconds = race({**calls, "limit": limit}, rounds)
    peak = limit.operations / seconds.pop("limit")
    floor = encoder_operations(AutoConfig.from_pretrained(MODEL), lengths) / peak
    return {
        "workload": name,
        "lengths": lengths,
        "real_tokens": round(real.float().mean().item(), 3),
        "limit_gflops": round(peak / 1e9),
        "share_of_limit": round(floor / seconds["fusedformer"], 3),
        "ms": {peer: round(time * 1e3, 2) for peer, time in seconds.items()},
        "settings": {peer: setting for peer, (setting, _) in best.items()},
        "largest_difference": differences,
    }


if __name__ == "__main__":
    typer.run(main)
