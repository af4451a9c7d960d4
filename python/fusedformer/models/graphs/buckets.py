"""Rounding a packed batch up to one of a few shapes, so that ragged batches share graphs."""

from itertools import accumulate
from typing import NamedTuple

# Beyond this a card takes longer than its host, and a graph would gain nothing.
MOST_TOKENS = 4096


class Bucket(NamedTuple):
    tokens: int
    sequences: int
    longest: int


class Placement(NamedTuple):
    bucket: Bucket
    offsets: list[int]  # of all the bucket's sequences
    first_sequence: int  # the batch's


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def place(lengths: list[int]) -> Placement | None:
    """Where sequences of these lengths lie in their bucket, or None if they are too many tokens.

    Their tokens come first. Spare tokens form sequences of their own after them, so that nothing
    real attends to one. Spare sequences are empty and come before, so that every sequence's offset
    is a token's index. An empty sequence or tile costs a kernel next to nothing.
    """
    real = sum(lengths)
    if real > MOST_TOKENS:
        return None
    step = 128 if real <= 1024 else 256
    tokens = max(16, _power_of_two(real)) if real <= 128 else -(-real // step) * step
    longest = min(tokens, max(128, _power_of_two(max(lengths))))
    spare = [min(longest, tokens - start) for start in range(real, tokens, longest)]
    sequences = max(16, _power_of_two(len(lengths) + 2))
    empty = sequences - len(lengths) - len(spare)
    offsets = list(accumulate([0] * (empty + 1) + lengths + spare))
    return Placement(Bucket(tokens, sequences, longest), offsets, empty)
