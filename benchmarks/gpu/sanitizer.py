"""Starting a worker under compute-sanitizer, and reading what that found."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu.worker import CASE_MARK

_REPORT = "========= "
_HARMLESS = re.compile(r"COMPUTE-SANITIZER|\w+ SUMMARY: 0 |$")


def prefix(tool: str) -> list[str]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return [
        shutil.which("compute-sanitizer") or str(toolkit / "bin" / "compute-sanitizer"),
        f"--tool={tool}",
        "--kernel-name=kns=2ff4cuda",  # the namespace ff::cuda, mangled
        "--report-api-errors=no",  # torch makes calls that it expects to fail
        "--print-limit=20",
    ]


def findings(log: str) -> Iterator[tuple[str | None, str]]:
    """Each line that reports a fault, with the case that was running, if one was.

    An exit status would not do: a worker that runs out of time never gives one.
    """
    case = None
    for line in log.splitlines():
        if CASE_MARK in line:
            case = line.partition(CASE_MARK)[2] or None
        elif _REPORT in line and not line.startswith("=" * len(_REPORT)):
            report = line.partition(_REPORT)[2].strip()
            if not _HARMLESS.match(report):
                yield case, report
