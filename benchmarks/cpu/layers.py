"""ff.nn's encoder and decoder layers against torch's, with its inference fast path on."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

import fusedformer as ff
from benchmarks.common import RESULTS, save
from fusedformer.cli.timing import race

KINDS = ("TransformerEncoderLayer", "TransformerDecoderLayer")
WIDTHS = (64, 256, 1024)
# (samples, length)
SHAPES = ((1, 8), (32, 8), (4, 128), (1, 2048))


def main(rounds: int = 3, output: Path = RESULTS / "layers.json") -> None:
    grid = list(itertools.product(KINDS, ("inference", "training"), WIDTHS, SHAPES))
    results = [measure(*cell, rounds) for cell in track(grid, "Timing", auto_refresh=False)]
    save(output, results)

    table = Table("speed-up", "", "width", *(f"{samples} × {length}" for samples, length in SHAPES))
    for key, rows in itertools.groupby(
        results, lambda row: (row["layer"], row["mode"], str(row["width"]))
    ):
        table.add_row(*key, *(f"{row['speedup']:.2f}×" for row in rows))
    Console(width=120).print(table)


def measure(
    kind: str, mode: str, width: int, shape: tuple[int, int], rounds: int
) -> dict[str, Any]:
    arguments = (width, max(2, width // 64), 4 * width)
    stock, fused = (
        getattr(source, kind)(*arguments, batch_first=True) for source in (torch.nn, ff.nn)
    )
    fused.load_state_dict(stock.state_dict())
    inputs, options = [torch.randn(*shape, width, requires_grad=mode == "training")], {}
    if kind == "TransformerDecoderLayer":
        inputs.append(torch.randn_like(inputs[0]))
        causal = torch.nn.Transformer.generate_square_subsequent_mask(shape[1])
        options = {"tgt_mask": causal, "tgt_is_causal": True}
    with torch.no_grad():
        outputs = [layer.eval()(*inputs, **options) for layer in (fused, stock)]
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)

    def step(layer: torch.nn.Module) -> Callable[[], Any]:
        if mode == "inference":
            return lambda: layer(*inputs, **options)
        leaves = [inputs[0], *layer.train().parameters()]
        return lambda: torch.autograd.grad(layer(*inputs, **options), leaves, outputs[0])

    with torch.set_grad_enabled(mode == "training"):
        seconds = race({"torch": step(stock), "fused": step(fused)}, rounds)
    return {
        "layer": kind,
        "mode": mode,
        "width": width,
        "shape": "{} × {}".format(*shape),
        "torch_ms": round(seconds["torch"] * 1e3, 3),
        "speedup": round(seconds["torch"] / seconds["fused"], 2),
    }


if __name__ == "__main__":
    typer.run(main)
