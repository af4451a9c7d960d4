"""One command: the build and then its stages, within a budget.

This process imports neither torch nor fusedformer, so nothing that a card does can stop it.
"""

import hashlib
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu import sanitizer
from benchmarks.gpu.paths import ROOT
from benchmarks.gpu.results import (
    FAILED,
    FAILURES,
    FORMAT,
    PASSED,
    Record,
    Results,
    describe_tally,
    new_stage,
    read_log,
    verdict,
)
from benchmarks.gpu.stages import BUILD, Stage
from benchmarks.gpu.supervisor import Supervisor
from benchmarks.gpu.worker import Job

_SECONDS_TO_WIND_UP = 8
_MOST_FAILURES_SHOWN = 4


class Options(NamedTuple):
    seconds: float
    build: bool
    workers: int | None
    rehearse: bool
    faults: Mapping[str, str]


def run_stages(stages: Sequence[Stage], path: Path, options: Options) -> bool:
    """Whether every stage passed."""
    deadline = time.monotonic() + options.seconds - min(_SECONDS_TO_WIND_UP, options.seconds / 2)
    records = {stage.name: new_stage() for stage in (BUILD, *stages)}
    document = {
        "format": FORMAT,
        "started": datetime.now(UTC).isoformat(),
        "source": _source_digest(),
        "rehearsal": options.rehearse,
        "budget_seconds": options.seconds,
        "stages": records,
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        results = Results(path, Path(scratch), document)
        try:
            # Nothing runs without the build, so it may take all the time that there is.
            _run_stage(BUILD, deadline - time.monotonic(), results, options)
            if all(_has_passed(records[BUILD.name], case) for case in ("card", "import")):
                for index, stage in enumerate(stages):
                    seconds = allowance(stages[index:], deadline - time.monotonic())
                    _run_stage(stage, seconds, results, options)
        finally:
            results.save()
    # Last, where it is seen even if only the end of the output is.
    print("\nSummary")
    for name, record in records.items():
        print(_headline(name, record), *_failures(record), sep="\n")
    print(f"Results: {results.path}\nLogs: {results.archive}")
    return all(record["status"] == PASSED for record in records.values())


def allowance(remaining: Sequence[Stage], seconds_left: float) -> float:
    """The first stage's share of what is left, so that unused time rolls on."""
    return seconds_left * remaining[0].share / sum(stage.share for stage in remaining)


def _run_stage(stage: Stage, seconds: float, results: Results, options: Options) -> None:
    record, start = results.document["stages"][stage.name], time.monotonic()
    folder = results.logs / stage.name
    folder.mkdir()
    cores = len(os.sched_getaffinity(0))
    workers = min(options.workers or cores, stage.most_workers)

    def update() -> None:
        record["status"] = verdict(record, "" if options.rehearse else stage.proof)
        record["seconds"] = round(time.monotonic() - start)
        results.save_if_due()

    job = Job(str(folder), "", seconds, options.rehearse, options.build, options.faults)
    environment = {**_environment(max(cores // workers, 1)), **stage.environment}
    try:
        Supervisor(record, stage.command(options.rehearse), environment, job).run(workers, update)
    finally:
        if stage.sanitizer_tool:
            _add_findings(record, folder)
        update()
    print(_headline(stage.name, record), flush=True)


def _environment(threads: int) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("FUSEDFORMER_BACKEND", "FUSEDFORMER_EMULATOR", "TRITON_INTERPRET")
    }
    # The build is in place, so the Python environment may be read-only.
    paths = str(ROOT / "python"), str(ROOT), inherited.get("PYTHONPATH")
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONHASHSEED": "0",  # so that all workers give the cases the same names
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "OMP_NUM_THREADS": str(threads),
        "OMP_WAIT_POLICY": "passive",  # a waiting worker must not disturb the one that times
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _add_findings(record: Record, folder: Path) -> None:
    for log in folder.glob("*.log"):
        first_of_each: dict[str | None, str] = {}
        for case, report in sanitizer.findings(read_log(log).decode(errors="replace")):
            first_of_each.setdefault(case, report)
        for case, report in first_of_each.items():
            if case in record["cases"]:
                record["cases"][case].update(status=FAILED, reason=report)
            else:
                record["problems"].append(report)


def _source_digest() -> str:
    """Tells which code was measured, where there is no git."""
    digest = hashlib.sha256()
    for path in sorted([*(ROOT / "csrc").rglob("*.*"), *(ROOT / "python").rglob("*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _has_passed(stage: Record, case: str) -> bool:
    return case in stage["cases"] and stage["cases"][case]["status"] == PASSED


def _headline(name: str, stage: Record) -> str:
    status = stage["status"] if stage["status"] == PASSED else stage["status"].upper()
    return f"{name}: {status} in {stage['seconds']} s ({describe_tally(stage) or 'no cases'})"


def _failures(stage: Record) -> list[str]:
    texts = stage["problems"] + [
        f"{name} {case['status']}: {case['reason']}"
        for name, case in stage["cases"].items()
        if case["status"] in FAILURES
    ]
    return [f"  {' '.join(text.split())[:400]}" for text in texts[:_MOST_FAILURES_SHOWN]]
