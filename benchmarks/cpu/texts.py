"""Texts for the tools that tokenize by themselves."""

import numpy as np

from fusedformer.cli.batches import sample_lengths

# One token a word, in every tokenizer here.
WORDS = "the old house near river was full of light and people came to see it every day"


def texts(kind: str, count: int, seed: int) -> list[str]:
    """With the lengths of real text, once the tokenizer has added its two marks."""
    random = np.random.default_rng(seed)
    return [
        " ".join(random.choice(WORDS.split(), n - 2)) for n in sample_lengths(kind, count, seed)
    ]
