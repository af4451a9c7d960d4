"""Batches whose lengths are distributed like those of real text."""

import numpy as np
import torch
from torch import Tensor

_LEVELS = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1)
# Lengths in BERT tokens at those quantiles: sentences and pairs from the STS Benchmark's
# development set, and passages with a question from XQuAD's English part.
QUANTILES = {
    "sentences": (5, 9, 10, 14, 21, 27, 38, 45),
    "pairs": (11, 17, 20, 28, 41, 51, 71, 87),
    "passages": (43, 111, 133, 164, 213, 264, 512, 512),
}


def sample_lengths(kind: str, count: int, seed: int) -> list[int]:
    levels = np.random.default_rng(seed).random(count)
    return [round(length) for length in np.interp(levels, _LEVELS, QUANTILES[kind])]


def token_batch(lengths: list[int]) -> dict[str, Tensor]:
    """Random ids from BERT's vocabulary, padded on the right."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(1000, 28000, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids * mask, "attention_mask": mask}


def inference_workloads(seed: int) -> dict[str, list[int]]:
    return {
        "1 query of 6 tokens": [6],
        "1 query of 14 tokens": [14],
        "1 query of 27 tokens": [27],
        "1 × 128 tokens": [128],
        "8 × 128 tokens": [128] * 8,
        "32 sentence pairs": sample_lengths("pairs", 32, seed),
        "8 passages": sample_lengths("passages", 8, seed),
    }
