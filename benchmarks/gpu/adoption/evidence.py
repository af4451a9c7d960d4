"""The results of several commands on one card, read as one."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.gpu.results import FORMAT, NOT_REACHED, PASSED, Record
from benchmarks.gpu.stages import BUILD, STAGES

Row = dict[str, Record]  # one workload: contender -> case


class UnusableResults(Exception):
    pass


class Evidence:
    """A stage that was run more than once counts as it was last."""

    def __init__(self, files: Sequence[Path]) -> None:
        documents = sorted(map(_read, files), key=lambda document: document["started"])
        cards = [document["stages"][BUILD.name]["cases"]["card"] for document in documents]
        if len(names := {card["name"] for card in cards}) > 1:
            raise UnusableResults(f"the files are from different cards, {sorted(names)}")
        self.card = cards[-1]
        self.is_rehearsal = any(document["rehearsal"] for document in documents)
        self.sources = list(dict.fromkeys(document["source"] for document in documents))
        latest: dict[str, Record] = {}
        for document in documents:
            for name, stage in document["stages"].items():
                if name not in latest or stage["status"] != NOT_REACHED:
                    latest[name] = stage
        self.stages = {name: latest[name] for name in (BUILD.name, *STAGES) if name in latest}

    def cases(self, stage: str) -> dict[str, Record]:
        return self.stages[stage]["cases"] if stage in self.stages else {}

    def rows(self, stage: str) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        for case in self.cases(stage).values():
            if "workload" in case:
                rows.setdefault(case["workload"], {})[case["contender"]] = case
        return rows

    def checks(self, **wanted: str) -> Iterator[Record]:
        return (case for case in self.cases("check").values() if wanted.items() <= case.items())


def times(row: Row, figure: str) -> dict[str, float]:
    """Of the contenders that were measured."""
    return {name: case[figure] for name, case in row.items() if case["status"] == PASSED}


def table_entry(row: Row) -> tuple[str, str] | None:
    entry = row.get("torch", {}).get("entry")
    return None if entry is None else (entry[0], entry[1])


def op_times(row: Row) -> dict[str, float]:
    """The card's time, unless the call is so small that the host's decides."""
    entry = table_entry(row)
    return times(row, "wall_ms" if entry and entry[1] == "small" else "ms")


def _read(path: Path) -> Record:
    try:
        document = json.loads(path.read_bytes())
    except ValueError:
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UnusableResults(f"{path} is not a JSON file that `run` wrote")
    if "capability" not in document["stages"][BUILD.name]["cases"].get("card", {}):
        raise UnusableResults(f"the run that wrote {path} found no card")
    return document
