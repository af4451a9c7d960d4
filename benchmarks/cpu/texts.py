"""Texts for the tools that tokenize by themselves."""

import re
from pydoc_data.topics import topics

import numpy as np

from fusedformer.cli.batches import sample_lengths

# One token a word, in every tokenizer here.
WORDS = "the old house near river was full of light and people came to see it every day"
_PLAIN_PROSE = r"[A-Z][^_=>\[{|]*\."


def texts(kind: str, count: int, seed: int) -> list[str]:
    """With the lengths of real text, once the tokenizer has added its two marks."""
    random = np.random.default_rng(seed)
    return [
        " ".join(random.choice(WORDS.split(), n - 2)) for n in sample_lengths(kind, count, seed)
    ]


def passages(count: int) -> list[str]:
    """Real prose, which every Python has: paragraphs of its language reference."""
    paragraphs = {" ".join(x.split()) for text in topics.values() for x in text.split("\n\n")}
    prose = sorted(x for x in paragraphs if len(x) > 300 and re.fullmatch(_PLAIN_PROSE, x))
    return prose[:: len(prose) // count][:count]


def sentences(count: int) -> list[str]:
    return [passage.partition(". ")[0] + "." for passage in passages(count)]
