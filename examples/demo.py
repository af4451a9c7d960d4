"""Times bert-base-uncased on real sentences, before and after `ff.fuse`."""

import statistics
import timeit
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModel, AutoTokenizer, logging

import fusedformer as ff

NAME = "google-bert/bert-base-uncased"
SENTENCES = [
    "How long should green tea steep?",
    "The night train to Vienna was late again.",
    "Thanks!",
    "Although the forecast promised sun, the match was called off after an hour of heavy rain.",
    "She keeps bees on the roof of the library.",
    "My laptop will not wake from sleep since the last update, and holding the power button does "
    "nothing unless I first unplug the external monitor and wait for about a minute.",
    "Is the museum open on Mondays?",
    "Two otters were seen near the old mill, the first in that river for forty years.",
]


@torch.inference_mode()
def run(model: Any, batch: Any) -> tuple[float, torch.Tensor]:
    """Milliseconds a call, and the real tokens' hidden states."""
    states = model(**batch).last_hidden_state[batch["attention_mask"].bool()]
    return 1e3 * statistics.median(
        timeit.repeat(lambda: model(**batch), number=1, repeat=7)
    ), states


def main() -> None:
    logging.set_verbosity_error()
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)
    table = Table("input", "before", "after", "speed-up", "largest difference", title=NAME)
    for name, texts in {"1 sentence": SENTENCES[:1], "8 sentences": SENTENCES}.items():
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        before, expected = run(ff.unfuse(model), batch)
        after, states = run(ff.fuse(model, skip_padding=True), batch)
        difference = (states - expected).abs().max()
        table.add_row(
            name,
            f"{before:.1f} ms",
            f"{after:.1f} ms",
            f"{before / after:.1f}×",
            f"{difference:.1e}",
        )
    Console().print(table)
    print(ff.explain(model))


if __name__ == "__main__":
    main()
