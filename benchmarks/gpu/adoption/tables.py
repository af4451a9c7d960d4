"""The evidence as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.gpu import contenders
from benchmarks.gpu.adoption.decisions import Table
from benchmarks.gpu.adoption.evidence import Evidence, Row, op_times, times
from benchmarks.gpu.contenders import COMPILED, FUSED, GRAPHS, HUGGING_FACE
from benchmarks.gpu.results import PASSED, describe_tally

NOTHING = "Not measured."
_BEST_UNFUSED = (HUGGING_FACE, *COMPILED)
# title, stage, shape of the workloads, contender, peers, least speedup
_MODEL_TARGETS = (
    ("Ragged batches, inference", "inference", "ragged", FUSED, _BEST_UNFUSED, 2),
    ("Ragged batches, training", "training", "ragged", FUSED, _BEST_UNFUSED, 2),
    ("Dense batches, inference", "inference", "dense", FUSED, _BEST_UNFUSED, 1),
    ("Dense batches, training", "training", "dense", FUSED, _BEST_UNFUSED, 1),
    ("One query with graphs, against SDPA", "inference", "query", GRAPHS, (HUGGING_FACE,), 8),
)
_SHARE_OF_COPY_BANDWIDTH = 0.9
_BOUND_BY_MEMORY = ("softmax", "add_layer_norm", "add_rms_norm")
_BYTES_TO_FILL_A_CARD = 50e6


def machine(evidence: Evidence) -> str:
    card = evidence.card
    versions = ", ".join(f"{name} {version}" for name, version in card["versions"].items())
    text = (
        f"Measured on {card['name']}, compute capability {card['capability']}, with {versions}. "
        f"Source digest: {', '.join(evidence.sources)}."
    )
    if ceilings := _ceilings(evidence):
        text += (
            f" A copy moves {ceilings[0] / 1e9:.2f} TB/s, and a bfloat16 matmul reaches "
            f"{ceilings[1] / 1e9:.0f} TFLOP/s."
        )
    rows = [(name, x["status"], describe_tally(x)) for name, x in evidence.stages.items()]
    return f"{text}\n\n{_table(['Stage', 'Result', 'Cases'], rows)}"


def targets(evidence: Evidence) -> str:
    rows = []
    for title, stage, shape, ours, peers, least in _MODEL_TARGETS:
        loads = [row for row in evidence.rows(stage).values() if row[FUSED]["shape"] == shape]
        speedups = [_speedup(row, ours, peers) for row in loads]
        rows.append(_target_row(title, least, speedups, "{:.2f}×"))
    shares = [
        _share_of_ceiling(evidence, row, ("cuda", "triton"))
        for row in evidence.rows("ops").values()
        if row["torch"]["op"] in _BOUND_BY_MEMORY
        and row["torch"].get("bytes_moved", 0) >= _BYTES_TO_FILL_A_CARD
    ]
    title = "Softmax and norms, share of copy bandwidth"
    rows.append(_target_row(title, _SHARE_OF_COPY_BANDWIDTH, shares, "{:.0%}"))
    return _table(["Workloads", "Target on an H100", "Worst measured", "Met"], rows)


def _speedup(row: Row, ours: str, peers: Sequence[str]) -> float | None:
    found = times(row, "wall_ms")
    if not found.keys() >= {ours, *peers}:
        return None
    return min(found[name] for name in peers) / found[ours]


def _target_row(title: str, least: float, values: list[float | None], form: str) -> list[str]:
    known = [value for value in values if value is not None]
    if not known:
        return [title, form.format(least), "", "Not measured"]
    met = "No" if min(known) < least else "Yes" if known == values else "Partly measured"
    return [title, form.format(least), form.format(min(known)), met]


def models(evidence: Evidence, stage: str) -> str:
    rows = evidence.rows(stage)
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    cells = [
        [load, *(_cell(row, times(row, "wall_ms"), name) for name in names)]
        for load, row in rows.items()
    ]
    return _table(["ms", *names], cells)


def ops(evidence: Evidence) -> str:
    ours, cells = contenders.BACKENDS, []
    for load, row in evidence.rows("ops").items():
        found = op_times(row)
        peer = min(found.keys() - set(ours), key=found.__getitem__, default=None)
        share = _share_of_ceiling(evidence, row, ours)
        cells.append(
            [
                load,
                *(_cell(row, found, name) for name in ours),
                f"{_cell(row, found, peer)} ({peer})" if peer else "",
                "" if share is None else f"{share:.0%}",
            ]
        )
    return _table(["ms", *ours, "Best peer", "Share of the ceiling"], cells)


def defaults(table: Table) -> str:
    rankings = [(op, kind, ", ".join(table[op][kind])) for op in table for kind in table[op]]
    return _table(["Op", "Kind", "Backends, best first"], rankings)


def _ceilings(evidence: Evidence) -> tuple[float, float] | None:
    """Bytes, and half-precision operations, in a millisecond."""
    cases = evidence.cases("ops")
    copy, matmul = cases.get(contenders.COPY, {}), cases.get(contenders.MATMUL, {})
    if "ms" not in copy or "ms" not in matmul:
        return None
    return copy["bytes_moved"] / copy["ms"], matmul["operations"] / matmul["ms"]


def _share_of_ceiling(evidence: Evidence, row: Row, names: Sequence[str]) -> float | None:
    """For the fastest of these contenders. Only forward passes have their work counted."""
    found = [row[name] for name in names if "bytes_moved" in row.get(name, {})]
    found = [case for case in found if case["status"] == PASSED]
    if not found or not (ceilings := _ceilings(evidence)):
        return None
    best = min(found, key=lambda case: case["ms"])
    if best["operations"] and "float32" in best["workload"]:  # whose ceiling is not measured
        return None
    return max(best["bytes_moved"] / ceilings[0], best["operations"] / ceilings[1]) / best["ms"]


def _cell(row: Row, found: dict[str, float], name: str) -> str:
    if name in found:
        return f"{found[name]:.3g}"
    return row[name]["status"] if name in row else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    if not (rows := list(rows)):
        return NOTHING
    lines = header, ["---"] * len(header), *rows
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
