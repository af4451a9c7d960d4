"""LoRA, language models and their loss alone: forward and backward, with dropout on."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
import typer
from rich.console import Console
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
)

import fusedformer as ff
from benchmarks.common import MODEL, RESULTS, save
from benchmarks.cpu import onednn
from fusedformer.cli.batches import sample_lengths, token_batch
from fusedformer.cli.memory import peak_bytes
from fusedformer.cli.timing import MultiplyAddLimit, race

OURS, UNFUSED, COMPILED = "fusedformer", "unfused", "torch.compile"
Steps = dict[str, Callable[[], Any]]


def step_of(model: Any, batch: dict[str, Any]) -> Callable[[], Tensor]:
    def run() -> Tensor:
        loss = model.train()(**batch).loss
        loss.backward()
        model.zero_grad()
        return loss

    return run


def peers_of(stock: Any, compiles: bool) -> dict[str, Any]:
    peers = {UNFUSED: stock, onednn.NAME: onednn.copy_of(stock)}
    return peers | ({COMPILED: torch.compile(stock, dynamic=False)} if compiles else {})


def lora(compiles: bool) -> Iterator[tuple[str, Steps]]:
    full = AutoModelForSequenceClassification.from_pretrained(MODEL)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", lora_dropout=0.1)
    stock = peft.get_peft_model(copy.deepcopy(full), config)
    models = {OURS: ff.fuse(copy.deepcopy(stock)), "fused, all weights": ff.fuse(full)}
    batch = token_batch([128] * 8) | {"labels": torch.arange(8) % 2}
    steps = {name: step_of(x, batch) for name, x in (models | peers_of(stock, compiles)).items()}
    yield "bert-base, LoRA on all linear layers, 8 × 128", steps


def language_model(stock: Any, batch: dict[str, Any], compiles: bool) -> Steps:
    models = {
        OURS: ff.fuse(copy.deepcopy(stock), skip_logits=True),
        "fused, with logits": ff.fuse(copy.deepcopy(stock)),
    }
    with torch.no_grad():
        losses = [x.eval()(**batch).loss for x in (stock, *models.values())]
    torch.testing.assert_close(losses[1:], losses[:1] * 2, rtol=1e-5, atol=0)
    return {name: step_of(x, batch) for name, x in (models | peers_of(stock, compiles)).items()}


def masked(compiles: bool) -> Iterator[tuple[str, Steps]]:
    stock = AutoModelForMaskedLM.from_pretrained("distilbert/distilbert-base-uncased")
    batch = token_batch(sample_lengths("passages", 6, seed=0))
    is_chosen = (torch.rand(batch["input_ids"].shape) < 0.15) & batch["attention_mask"].bool()
    batch["labels"] = batch["input_ids"].masked_fill(~is_chosen, -100)
    yield "DistilBERT, masked LM, 6 passages", language_model(stock, batch, compiles)


def causal(compiles: bool) -> Iterator[tuple[str, Steps]]:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    ids = torch.randint(stock.config.vocab_size, (1, 512))
    batch = {"input_ids": ids, "labels": ids}
    yield "SmolLM2-135M, causal LM, 512 tokens", language_model(stock, batch, compiles)


def loss_alone(compiles: bool) -> Iterator[tuple[str, Steps]]:
    inputs = torch.randn(4096, 768, requires_grad=True), torch.randn(50_000, 768) / 28
    inputs[1].requires_grad_()
    target = torch.randint(50_000, (4096,))
    chunked = partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    forms: dict[str, Any] = {
        OURS: ff.linear_cross_entropy,
        UNFUSED: lambda x, weight, target: F.cross_entropy(F.linear(x, weight), target),
        onednn.NAME: lambda x, weight, y: F.cross_entropy(onednn.linear(x, weight, None), y),
        "torch's chunked form": chunked,
    }
    yield (
        "The loss alone, 4,096 tokens, 50,000 words",
        {
            name: lambda form=form: torch.autograd.grad(form(*inputs, target), inputs)  # type: ignore[misc]
            for name, form in forms.items()
        },
    )


def main(
    only: list[str] | None = None,
    rounds: int = 3,
    compiles: bool = True,
    output: Path = RESULTS / "fine_tuning.json",
) -> None:
    torch.manual_seed(0)
    results = []
    for case in (lora, masked, causal, loss_alone):
        for workload, steps in case(compiles) if not only or case.__name__ in only else ():
            peaks = {name: peak_bytes(x, torch.device("cpu")) for name, x in steps.items()}
            limit = MultiplyAddLimit()
            seconds = race(steps | {"limit": limit}, rounds, warm=True)
            results.append(
                {
                    "workload": workload,
                    "limit_gflops": round(limit.operations / seconds.pop("limit") / 1e9),
                    "ms": {name: round(time * 1e3) for name, time in seconds.items()},
                    "peak_mb": {name: round(size / 1e6) for name, size in peaks.items()},
                }
            )
            Console().print(results[-1])
    save(output, results, ["transformers", "peft"])


if __name__ == "__main__":
    typer.run(main)
