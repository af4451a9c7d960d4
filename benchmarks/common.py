"""What the suites share: where results go, and BERT's arithmetic."""

import json
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fusedformer.cli.info import environment

MODEL = "google-bert/bert-base-uncased"
RESULTS = Path(__file__).parent / "results"


def encoder_operations(config: Any, lengths: list[int]) -> int:
    """Multiplications and additions in the layers' matrix products, on real tokens alone."""
    width = config.hidden_size
    per_token = 4 * width * width + 2 * width * config.intermediate_size
    per_layer = sum(2 * n * per_token + 4 * n * n * width for n in lengths)
    return config.num_hidden_layers * per_layer


def save(path: Path, results: list[dict[str, Any]], packages: Iterable[str] = ()) -> None:
    facts = environment() | {name: version(name) for name in packages}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"environment": facts, "results": results}, indent=1) + "\n")
