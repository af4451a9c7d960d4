"""Calls whose time is the host's: twelve layers of width 16, and one short query through MiniLM.

Small batches on a GPU are bound in the same way. With `--emulator`, the CUDA backend's host code
is timed too, with its launches stubbed out.
"""

import copy
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import typer
from rich import print

import fusedformer as ff
from benchmarks.common import RESULTS, save
from benchmarks.cpu import peers
from fusedformer import backends
from fusedformer.backends import cuda_library
from fusedformer.cli.batches import token_batch
from fusedformer.cli.timing import race

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 128}

Case = tuple[str, str, Callable[[], Any], Callable[[], Any]]


def main(
    rounds: int = 15,
    emulator: bool = False,
    exports: Path = Path("build/peers"),
    output: Path = RESULTS / "launch_overhead.json",
) -> None:
    results = []
    for name, peer, ours, theirs in (*tiny_cases(emulator), query_case(exports)):
        seconds = race({"fusedformer": ours, peer: theirs}, rounds)
        results.append({"call": name, "ms": {k: round(1e3 * x, 3) for k, x in seconds.items()}})
        print(results[-1], f"{seconds[peer] / seconds['fusedformer']:.2f}×")
    save(output, results, ("transformers", "onnxruntime"))


def tiny_cases(emulator: bool) -> Iterator[Case]:
    batch = token_batch([8, 5, 3, 6])
    batch["input_ids"] %= TINY["vocab_size"]

    def infer(model: Any) -> None:
        with torch.inference_mode():
            model(**batch)

    def train(model: Any) -> None:
        model.zero_grad()
        model(**batch, labels=torch.tensor([0, 1, 1, 0])).loss.backward()

    def both(step: Any, dtype: torch.dtype = torch.float32) -> list[Callable[[], Any]]:
        config = transformers.BertConfig(**TINY)
        stock = transformers.BertForSequenceClassification(config).to(dtype).train(step is train)
        return [partial(step, model) for model in (ff.fuse(copy.deepcopy(stock)), stock)]

    yield "width 16, padded classification", "unfused", *both(infer)
    yield "width 16, training step", "unfused", *both(train)
    if emulator:
        cuda_library.path = build_emulator()
        cuda_library.load().ff_emulator_skip_kernels(True)
        backends.ON_CPU += ("cuda",)
        ours, theirs = both(train, torch.bfloat16)
        for card, is_hopper in {"an H100": True, "other cards": False}.items():
            name = f"width 16, training step, the host's code for {card}"
            yield name, "unfused", partial(on_emulated_card, is_hopper, ours), theirs


def on_emulated_card(is_hopper: bool, call: Callable[[], Any]) -> None:
    cuda_library.load().ff_emulator_be_hopper(is_hopper)
    cuda_library.runs_hopper_products = lambda device: is_hopper
    with ff.backend("cuda"), ff.hopper_products(is_hopper):
        call()


def build_emulator() -> str:
    """Without the sanitizers, which would be timed too."""
    root = RESULTS.parents[1]
    folder, source = root / "build" / "timed-emulator", root / "tests" / "emulator"
    settings = ["-DSANITIZE=OFF", "-DCMAKE_BUILD_TYPE=Release", f"-DTORCH_ROOT={torch.__path__[0]}"]
    subprocess.run(["cmake", "-G", "Ninja", "-S", source, "-B", folder, *settings], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return str(folder / "libemulator.so")


def query_case(exports: Path) -> Case:
    model, batch = ff.fuse(transformers.AutoModel.from_pretrained(MINILM)), token_batch([14])
    runners = peers.onnx_runtime_settings(MINILM, exports)
    _, theirs = peers.fastest(runners, batch)
    ours = torch.inference_mode()(lambda: model(**batch).last_hidden_state)
    torch.testing.assert_close(ours(), torch.as_tensor(theirs()), rtol=0, atol=1e-3)
    return "MiniLM, 1 query of 14 tokens", "ONNX Runtime", ours, theirs


if __name__ == "__main__":
    typer.run(main)
