"""What the evidence says that the defaults should be."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import geometric_mean

from benchmarks.gpu.adoption.evidence import Evidence, Row, op_times, table_entry, times
from benchmarks.gpu.contenders import BACKENDS, FUSED, HUGGING_FACE
from benchmarks.gpu.results import CUT_SHORT, FAILURES, NOT_REACHED, PASSED, Record

Table = dict[str, dict[str, list[str]]]  # op -> kind -> backends, best first

# A time up to this multiple of another does not count as slower.
NOISE = 1.05
FALLBACK = "torch"
# A stack of layers runs in one call only while "cuda" leads these entries.
_ONE_CALL_LAYER = {
    (op, "small")
    for op in (
        "linear",
        "attention",
        "varlen_attention",
        "rotary",
        "add_layer_norm",
        "add_rms_norm",
    )
}


def backend_table(evidence: Evidence, earlier: Table) -> Table:
    """`earlier` with what was measured now, and without the backends that are now known to fail."""
    table = {
        op: {
            kind: [name for name in names if not _failed_its_check(evidence, name, op)]
            for kind, names in kinds.items()
        }
        for op, kinds in earlier.items()
    }
    entries: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in evidence.rows("ops").values():
        if entry := table_entry(row):
            entries[entry].append(row)
    for (op, kind), rows in entries.items():
        if ranking := _ranking(evidence, op, rows):
            if (op, kind) in _ONE_CALL_LAYER and _fused_queries_are_faster(evidence):
                ranking.sort(key=lambda name: name != "cuda")
            table.setdefault(op, {})[kind] = ranking
    return table


def _fused_queries_are_faster(evidence: Evidence) -> bool:
    """That shows what the one call saves the host, which no op's own time does."""
    rows = [row for row in evidence.rows("inference").values() if row[FUSED]["shape"] == "query"]
    found = [times(row, "wall_ms") for row in rows]
    return bool(found) and all(x.get(FUSED, math.inf) < x.get(HUGGING_FACE, 0) for x in found)


def _failed_its_check(evidence: Evidence, backend: str, op: str) -> bool:
    return backend != FALLBACK and _any_failed(evidence.checks(backend=backend, op=op))


def _ranking(evidence: Evidence, op: str, rows: list[Row]) -> list[str] | None:
    """By mean speed. A backend leads torch only if it is slower on none of the workloads."""
    measured = [op_times(row) for row in rows]
    if not all(FALLBACK in row for row in measured):
        return None
    candidates = []
    for name in BACKENDS:
        checks = list(evidence.checks(backend=name, op=op))
        cases = [row[name] for row in rows if name in row]
        # To leave out a backend that had no fair trial would say that it lost.
        if any(case.get("is_missing") for case in cases):
            return None
        if name == FALLBACK or _any_failed(checks + cases):
            continue
        was_timed = {case["status"] for case in cases} == {PASSED}
        if _any_unfinished(checks + cases) or (was_timed and not checks):
            return None
        if was_timed:
            candidates.append(name)

    def place(name: str) -> tuple[bool, float]:
        ratios = [row[name] / row[FALLBACK] for row in measured if name in row]
        return max(ratios) > NOISE, geometric_mean(ratios)

    return sorted([FALLBACK, *candidates], key=place)


def better_tiles(evidence: Evidence) -> Iterator[tuple[str, str, list[int] | None]]:
    """Architecture, entry and value. A gain stands even if a later candidate ended its search."""
    for name, case in evidence.cases("tune").items():
        if case.get("best", case["before"]) != case["before"]:
            yield case["architecture"], name, case["best"]


def _any_failed(cases: Iterable[Record]) -> bool:
    return any(case["status"] in FAILURES for case in cases)


def _any_unfinished(cases: Iterable[Record]) -> bool:
    return any(case["status"] in (NOT_REACHED, CUT_SHORT) for case in cases)
