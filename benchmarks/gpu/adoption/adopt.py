"""Writes the decisions into the package, and the tables and charts into the docs."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.adoption import decisions, tables
from benchmarks.gpu.adoption.charts import draw_speedups
from benchmarks.gpu.adoption.evidence import Evidence, UnusableResults, op_times, times
from benchmarks.gpu.paths import DEFAULTS, PAGE, ROOT, TILES


def adopt_results(files: Sequence[Path], root: Path) -> None:
    evidence = Evidence(files)
    if evidence.is_rehearsal and root == ROOT:
        raise UnusableResults("a rehearsal's times mean nothing; --root writes them elsewhere")

    defaults = json.loads(_read(root, DEFAULTS))
    capability = evidence.card["capability"]
    if table := decisions.backend_table(evidence, defaults["measured"].get(capability, {})):
        defaults["measured"][capability] = table
    _write(root, DEFAULTS, _with_lists_on_one_line(defaults))

    tiles = json.loads(_read(root, TILES))
    for architecture, name, entry in decisions.better_tiles(evidence):
        print(f"{architecture}, {name}: {tiles[architecture][name]} -> {entry}")
        tiles[architecture][name] = entry
    _write(root, TILES, _with_lists_on_one_line(tiles))

    sections = {
        "machine": tables.machine(evidence),
        "targets": tables.targets(evidence),
        "defaults": tables.defaults(table),
    }
    print(*sections.values(), sep="\n\n")
    _rewrite_page(root, sections | _timings(evidence, (root / PAGE).parent))


def _timings(evidence: Evidence, folder: Path) -> dict[str, str]:
    folder.mkdir(parents=True, exist_ok=True)
    sections = {}
    for stage in ("inference", "training", "ops"):
        is_ops, chart = stage == "ops", f"gpu-{stage}.png"
        sections[stage] = tables.ops(evidence) if is_ops else tables.models(evidence, stage)
        rows = {
            load: op_times(row) if is_ops else times(row, "wall_ms")
            for load, row in evidence.rows(stage).items()
        }
        if draw_speedups(rows, f"{stage}, {evidence.card['name']}", folder / chart):
            sections[stage] += f"\n\n![Speed relative to the best peer]({chart})"
        else:
            (folder / chart).unlink(missing_ok=True)
    return sections


def _rewrite_page(root: Path, sections: dict[str, str]) -> None:
    page = re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n{sections[match[1]]}\n<!-- end -->",
        _read(root, PAGE),
        flags=re.DOTALL,
    )
    _write(root, PAGE, page)


def _with_lists_on_one_line(value: Any) -> str:
    text = json.dumps(value, indent=1)
    return re.sub(r"\[[^\]]*\]", lambda row: json.dumps(json.loads(row[0])), text) + "\n"


def _read(root: Path, name: str) -> str:
    """Another root starts from the repository's files."""
    return (root / name if (root / name).exists() else ROOT / name).read_text(encoding="utf-8")


def _write(root: Path, name: str, text: str) -> None:
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text, encoding="utf-8")
