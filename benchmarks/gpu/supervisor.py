"""Runs a stage's workers until its cases or its time are used up, replacing those that die."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from benchmarks.gpu.paths import ROOT
from benchmarks.gpu.results import CRASHED, CUT_SHORT, HUNG, NOT_REACHED, Record, read_log
from benchmarks.gpu.worker import CASE_MARK, JOB_VARIABLE, Job

_SECONDS_TO_LIST_CASES = 180


class _Process:
    """One worker, and what it has told of itself."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], job: Job) -> None:
        events = Path(job.events)
        events.touch()
        self._events, self._unread = events.open("rb"), b""
        self.log = events.with_suffix(".log")
        self.case: Record | None = None
        self.case_started_at = 0.0
        self.has_worked = self.is_done = False
        self.hung_at = time.monotonic() + _SECONDS_TO_LIST_CASES
        with self.log.open("w") as log:
            self.popen = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**environment, JOB_VARIABLE: json.dumps(job._asdict())},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def new_events(self) -> Iterator[Record]:
        *lines, self._unread = (self._unread + self._events.read()).split(b"\n")
        return map(json.loads, lines)

    def kill(self) -> None:
        """With all that it started. Ninja's compilers leave its process group, but not its SID."""
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(ProcessLookupError, PermissionError):
                if os.getsid(int(entry.name)) == self.popen.pid:
                    os.kill(int(entry.name), signal.SIGKILL)

    def close(self, patience: float) -> None:
        """A process that is stuck in the driver outlives SIGKILL, and is left behind."""
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(max(patience, 0))
        self._events.close()

    def last_words(self) -> str:
        """A dumped stack starts with its innermost frame, and a traceback ends with it."""
        log = read_log(self.log).decode(errors="replace").strip()
        return log.rpartition(CASE_MARK)[2][:600] if self.case else log[-600:]


class Supervisor:
    """Fills in `stage`, a record from `new_stage`. Each worker gets a copy of `job`."""

    def __init__(
        self, stage: Record, command: Sequence[str], environment: Mapping[str, str], job: Job
    ) -> None:
        self._stage, self._command, self._environment, self._job = stage, command, environment, job
        self._deadline = time.monotonic() + job.seconds_left
        self._processes: list[_Process] = []
        self._numbers = count(1)

    def run(self, workers: int, on_progress: Callable[[], None]) -> None:
        try:
            for _ in range(workers):
                self._start()
            while self._processes and time.monotonic() < self._deadline:
                time.sleep(0.02)
                for process in list(self._processes):
                    self._attend(process)
                on_progress()
        finally:
            for process in self._processes:
                process.kill()
            patience_ends = time.monotonic() + 2
            for process in self._processes:
                self._read(process)  # a case that is still open stays CUT_SHORT
                process.close(patience_ends - time.monotonic())

    def _start(self) -> None:
        if (seconds_left := self._deadline - time.monotonic()) <= 0:
            return
        events = Path(self._job.folder) / f"worker-{next(self._numbers)}.events"
        job = self._job._replace(events=str(events), seconds_left=seconds_left)
        try:
            self._processes.append(_Process(self._command, self._environment, job))
        except OSError as error:
            self._add_problem(f"cannot start {self._command[0]}: {error.strerror}")

    def _attend(self, process: _Process) -> None:
        status = process.popen.poll()  # first, so that a dead worker's events are all read
        self._read(process)
        if status is None and time.monotonic() < process.hung_at:
            return
        process.kill()
        process.close(min(2, self._deadline - time.monotonic()))
        self._processes.remove(process)
        if process.is_done:
            return
        fate = HUNG if status is None else CRASHED
        reason = process.last_words() if status is None else f"{status=}: {process.last_words()}"
        if process.case is not None:
            self._end_case(process, {"status": fate, "reason": reason})
        if not process.has_worked:  # and so another would not either
            self._add_problem(f"a worker {fate} before its first case: {reason}")
        elif any(case["status"] == NOT_REACHED for case in self._stage["cases"].values()):
            self._start()

    def _read(self, process: _Process) -> None:
        cases = self._stage["cases"]
        for event in process.new_events():
            match event["event"]:
                case "listed":
                    for name, facts in event["cases"].items():
                        cases.setdefault(name, {"status": NOT_REACHED, **facts})
                case "started":
                    process.case, process.case_started_at = cases[event["case"]], time.monotonic()
                    process.has_worked = True
                    cases[event["case"]]["status"] = CUT_SHORT
                case "noted" if process.case is not None:
                    process.case.update(event["facts"])
                case "ended":
                    self._end_case(process, event["facts"])
                case "watch":
                    process.hung_at = time.monotonic() + event["seconds"]
                case "problem":
                    self._add_problem(event["text"])
                case "done":
                    process.is_done = True

    def _end_case(self, process: _Process, facts: Record) -> None:
        assert process.case is not None
        process.case.update(facts, seconds=round(time.monotonic() - process.case_started_at, 1))
        process.case = None

    def _add_problem(self, text: str) -> None:
        if text not in self._stage["problems"]:
            self._stage["problems"].append(text)
