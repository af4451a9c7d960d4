"""One command's JSON file and archive of logs. Both are whole at every moment."""

import io
import json
import math
import tarfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

Record = dict[str, Any]

FORMAT = 1
PASSED, SKIPPED, NOT_REACHED = "passed", "skipped", "not reached"
CUT_SHORT = "cut short"  # by the budget, which is no fault of the case's
FAILED, CRASHED, HUNG = FAILURES = "failed", "crashed", "hung"
INCOMPLETE = "incomplete"  # only of a stage

# A kernel that prints in a loop must not make the archive too large to bring home.
_BYTES_FROM_EACH_END = 200_000


def new_stage() -> Record:
    """`problems` are failures that belong to no case."""
    return {"status": NOT_REACHED, "seconds": 0, "problems": [], "cases": {}}


def tally(stage: Record) -> Counter[str]:
    return Counter(case["status"] for case in stage["cases"].values())


def describe_tally(stage: Record) -> str:
    return ", ".join(f"{count} {status}" for status, count in sorted(tally(stage).items()))


def verdict(stage: Record, proof: str = "") -> str:
    """A stage passes only if it ended, and a case with `proof` in its name passed."""
    counts = tally(stage)
    if stage["problems"] or any(counts[status] for status in FAILURES):
        return FAILED
    if counts.keys() <= {NOT_REACHED}:
        return NOT_REACHED
    if counts[NOT_REACHED] or counts[CUT_SHORT]:
        return INCOMPLETE
    cases = stage["cases"].items()
    return PASSED if any(proof in name and x["status"] == PASSED for name, x in cases) else FAILED


class Results:
    def __init__(self, path: Path, logs: Path, document: Record) -> None:
        self.path, self.logs, self.document = path, logs, document
        self.archive = path.with_name(f"{path.stem}-logs.tar.gz")
        self._saved_at = self._archived_at = -math.inf
        path.parent.mkdir(parents=True, exist_ok=True)

    def save(self) -> None:
        self._save_document()
        self._save_logs()

    def save_if_due(self) -> None:
        if time.monotonic() > self._saved_at + 1:
            self._save_document()
        if time.monotonic() > self._archived_at + 10:
            self._save_logs()

    def _save_document(self) -> None:
        _replace(self.path, (json.dumps(self.document, indent=1) + "\n").encode())
        self._saved_at = time.monotonic()

    def _save_logs(self) -> None:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
            for log in sorted(self.logs.glob("*/*.log")):
                content = read_log(log)
                member = tarfile.TarInfo(str(log.relative_to(self.logs)))
                member.size, member.mtime = len(content), log.stat().st_mtime
                archive.addfile(member, io.BytesIO(content))
        _replace(self.archive, packed.getvalue())
        self._archived_at = time.monotonic()


def read_log(path: Path) -> bytes:
    with path.open("rb") as file:
        if path.stat().st_size <= 2 * _BYTES_FROM_EACH_END:
            return file.read(2 * _BYTES_FROM_EACH_END)
        start = file.read(_BYTES_FROM_EACH_END)
        file.seek(-_BYTES_FROM_EACH_END, io.SEEK_END)
        return start + b"\n[...]\n" + file.read(_BYTES_FROM_EACH_END)


def _replace(path: Path, content: bytes) -> None:
    unfinished = path.with_name(f"{path.name}.tmp")
    unfinished.write_bytes(content)
    unfinished.replace(path)
