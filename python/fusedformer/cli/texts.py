"""The texts that `bench MODEL` runs."""

import random
from codecs import BOM_UTF16_BE, BOM_UTF16_LE, getincrementaldecoder
from itertools import cycle, islice
from pathlib import Path

from fusedformer.cli.batches import sample_lengths
from fusedformer.cli.errors import fail

_MOST_BYTES = 50_000_000
_WORDS = "the old mill by the river still turns when the spring rain comes down from the hills"


def choose_texts(path: Path | None, count: int, encoding: str | None = None) -> list[str]:
    """`count` lines drawn from the file, or else texts as long as real sentence pairs."""
    if path is None:
        lengths = sample_lengths("pairs", count, seed=0)
        return [" ".join(islice(cycle(_WORDS.split()), length - 2)) for length in lengths]
    lines = _read_lines(path, encoding)
    return list(islice(cycle(random.Random(0).sample(lines, min(count, len(lines)))), count))


def _read_lines(path: Path, encoding: str | None) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
    if len(data) > _MOST_BYTES:
        fail(f"{path} is larger than {_MOST_BYTES // 10**6} MB; a sample of its lines is enough")
    not_text = f"{path} is not a text file, or needs another --encoding, such as utf-16-le"
    # A guess among the older encodings is often wrong even for long files, so none is made.
    encoding = encoding or ("utf-16" if data[:2] in (BOM_UTF16_LE, BOM_UTF16_BE) else "utf-8-sig")
    try:
        # This leaves out a last character that was cut in two, as by `head -c`.
        text = getincrementaldecoder(encoding)().decode(data)
    except LookupError:
        fail(f"there is no encoding {encoding!r}")
    except UnicodeError as error:
        if b"\0" in data and not encoding.startswith("utf-16"):
            fail(not_text)
        fail(f"cannot read {path}: {error}. Name its encoding, as in --encoding cp1252")
    if "\0" in text:
        fail(not_text)
    if not (lines := [line.strip() for line in text.splitlines() if line.strip()]):
        fail(f"{path} has no texts; put one on each line")
    return lines
