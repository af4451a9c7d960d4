"""Fused against unfused calls in the tools that people use: encode and predict."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import print
from sentence_transformers import CrossEncoder, SentenceTransformer

import fusedformer as ff
from benchmarks.common import RESULTS, save
from benchmarks.cpu import onednn
from benchmarks.cpu.texts import texts
from fusedformer.cli.timing import race

Row = dict[str, Any]

EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def main(
    only: Annotated[str, typer.Option(help="Part of a model's name")] = "",
    seed: int = 0,
    rounds: int = 3,
    output: Path = RESULTS / "tools.json",
) -> None:
    suites = {
        **dict.fromkeys(EMBEDDERS, partial(encode, seed=seed)),
        RERANKER: partial(predict, seed=seed),
    }
    results = []
    for name, suite in suites.items():
        for row in suite(name, rounds) if only in name else ():
            results.append({"model": name.split("/")[1], **row})
            print(results[-1], f"{row['ms']['unfused'] / row['ms']['fusedformer']:.2f}×")
    save(output, results, ("transformers", "sentence-transformers"))


def variants(model: Any) -> dict[str, Any]:
    fused = ff.fuse(copy.deepcopy(model))
    return {"fusedformer": fused, "unfused": model, onednn.NAME: onednn.copy_of(model)}


def contenders(models: dict[str, Any], call: Callable[[Any], Any]) -> dict[str, Callable[[], Any]]:
    expected = call(models["unfused"])
    for name in models.keys() - {"unfused"}:
        torch.testing.assert_close(call(models[name]), expected, rtol=0, atol=1e-4)
    return {name: partial(call, model) for name, model in models.items()}


def milliseconds(seconds: dict[str, float]) -> dict[str, float]:
    return {name: round(time * 1e3, 2) for name, time in seconds.items()}


def encode(name: str, rounds: int, seed: int) -> Iterator[Row]:
    models = variants(SentenceTransformer(name, device="cpu"))
    mixed = texts("sentences", 800, seed) + texts("pairs", 150, seed) + texts("passages", 50, seed)
    contenders(models, lambda model: model.encode(mixed[::25]))
    calls = {name: partial(model.encode, mixed) for name, model in models.items()}
    yield {"call": "encode 1,000 mixed texts", "ms": milliseconds(race(calls, rounds, warm=True))}


def predict(name: str, rounds: int, seed: int) -> Iterator[Row]:
    pairs = [("who came to see the house", text) for text in texts("passages", 100, seed)]
    calls = contenders(variants(CrossEncoder(name, device="cpu")), lambda x: x.predict(pairs))
    yield {"call": "rerank 100 passages", "ms": milliseconds(race(calls, rounds, warm=True))}


if __name__ == "__main__":
    typer.run(main)
