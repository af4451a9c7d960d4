"""The texts that `bench MODEL` runs."""

import random
from itertools import cycle, islice
from pathlib import Path

from fusedformer.cli.batches import sample_lengths
from fusedformer.cli.errors import fail, require_extra

_MOST_BYTES = 50_000_000
_WORDS = "the old mill by the river still turns when the spring rain comes down from the hills"


def choose_texts(path: Path | None, count: int) -> list[str]:
    """`count` lines drawn from the file, or else texts as long as real sentence pairs."""
    if path is None:
        lengths = sample_lengths("pairs", count, seed=0)
        return [" ".join(islice(cycle(_WORDS.split()), length - 2)) for length in lengths]
    lines = _read_lines(path)
    return list(islice(cycle(random.Random(0).sample(lines, min(count, len(lines)))), count))


def _read_lines(path: Path) -> list[str]:
    require_extra("--texts", "charset_normalizer")
    import charset_normalizer

    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
    if len(data) > _MOST_BYTES:
        fail(f"{path} is larger than {_MOST_BYTES // 10**6} MB; a sample of its lines is enough")
    if (text := charset_normalizer.from_bytes(data).best()) is None:
        fail(f"{path} is not a text file")
    if not (lines := [line.strip() for line in str(text).splitlines() if line.strip()]):
        fail(f"{path} has no texts; put one on each line")
    return lines
