"""Fine-tunes a BERT classifier with the Hugging Face `Trainer`, with one added line.

`--compare` turns dropout off, trains the unfused model too, and compares the loss curves.
"""

import random
import tempfile
from typing import Any

import transformers
import typer

import fusedformer as ff

THINGS = ["film", "soup", "hotel room", "second half of the concert", "new phone that I bought"]
VERDICTS = [
    ["dull", "awful", "a waste of money", "broken"],
    ["superb", "lovely", "worth the wait", "a joy"],
]
OPENINGS = ["", "Honestly, ", "After thinking it over for a week, I have to say that "]


def reviews(count: int) -> list[tuple[str, int]]:
    """Made-up reviews of varying length, labelled 1 if they are favourable."""
    rng, rows = random.Random(0), []
    for _ in range(count):
        favourable, negated = rng.randrange(2), rng.randrange(2)
        verdict = "not " * negated + rng.choice(VERDICTS[favourable])
        rows.append(
            (f"{rng.choice(OPENINGS)}the {rng.choice(THINGS)} was {verdict}.", favourable ^ negated)
        )
    return rows


def train(name: str, steps: int, fuse: bool, **config: Any) -> list[float]:
    """Returns each step's loss."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **config)
    if fuse:
        ff.fuse(model)
    dataset = [{**tokenizer(text), "label": label} for text, label in reviews(8 * steps)]
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(
            model, settings, train_dataset=dataset, processing_class=tokenizer
        )
        trainer.remove_callback(transformers.ProgressCallback)
        seconds = trainer.train().metrics["train_runtime"]
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    label = "fused" if fuse else "stock"
    print(f"{label}: loss {losses[0]:.4f} -> {losses[-1]:.4f} in {seconds:.1f} s")
    return losses


def main(
    model: str = "google-bert/bert-base-uncased", steps: int = 100, compare: bool = False
) -> None:
    if not compare:
        train(model, steps, fuse=True)
        return
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    curves = [train(model, steps, fuse, **no_dropout) for fuse in (False, True)]
    difference = max(abs(a - b) for a, b in zip(*curves, strict=True))
    print(f"largest difference between the loss curves: {difference:.1e}")


if __name__ == "__main__":
    typer.run(main)
