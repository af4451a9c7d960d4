"""pytest, with each test as a case under the supervisor's watchdog.

The arguments are the seconds that a test may take, and then pytest's.
"""

import sys
import zlib
from functools import partial

import pytest

from benchmarks.gpu.worker import Case, Failure, Skip, Worker


class TestsAsCases:
    """A plugin that takes over pytest's loop."""

    def __init__(self, worker: Worker, seconds_each: float) -> None:
        self._worker, self._seconds_each = worker, seconds_each
        self._reports: list[pytest.TestReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._worker.report_problem(f"{report.nodeid}: {report.longreprtext[-600:]}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if not session.items:
            self._worker.report_problem("no test was selected")
        self._worker.serve(
            Case(item.nodeid, partial(self._run, item), self._seconds_each)
            for item in sorted(session.items, key=_urgency)
        )
        return True

    def _run(self, item: pytest.Item) -> None:
        self._reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        for report in self._reports:
            if report.failed:
                raise Failure(report.longreprtext)
        for report in self._reports:
            if report.skipped:
                reason = report.longrepr
                raise Skip(reason[2] if isinstance(reason, tuple) else "expected to fail")


def _urgency(item: pytest.Item) -> tuple[bool, int]:
    """Our own kernels first, and shuffled, so that a part of them is a fair sample."""
    return "torch-gpu" in item.nodeid, zlib.crc32(item.nodeid.encode())


if __name__ == "__main__":
    # Uncaptured output reaches the log even if the test crashes.
    options = ["-q", "--tb=short", "--capture=no", "--no-summary"]
    without = ["-p", "no:cacheprovider", "-p", "no:faulthandler"]
    plugin = TestsAsCases(Worker(), float(sys.argv[1]))
    sys.exit(pytest.main([*options, *without, *sys.argv[2:]], [plugin]))
