"""A worker's side of a stage: claiming cases, and telling the supervisor how they went.

Every worker lists the same cases and runs those that no other has claimed, so one that replaces a
dead worker carries on at the next case. It reports by adding lines of JSON to a file.
"""

import faulthandler
import hashlib
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.results import FAILED, PASSED, SKIPPED, Record
from benchmarks.gpu.turns import Turns

JOB_VARIABLE = "FUSEDFORMER_GPU_JOB"
CASE_MARK = ">>> case: "  # in the log, before each case's output
FAULTS = ("fail", "crash", "hang")


class Job(NamedTuple):
    folder: str  # shared by the stage's workers
    events: str
    seconds_left: float
    rehearse: bool
    build: bool
    faults: Mapping[str, str]  # text in a case's name -> one of FAULTS


class Case(NamedTuple):
    name: str
    run: Callable[[], Record | None]  # returns what to record, and raises to fail
    seconds: float = 60  # after which it counts as hung
    facts: Mapping[str, Any] = {}  # recorded even if it is not reached


class Skip(Exception):
    """The case does not apply here."""


class Failure(Exception):
    """A failure that its message explains, with no traceback."""


class Worker:
    def __init__(self) -> None:
        self.job = Job(**json.loads(os.environ.pop(JOB_VARIABLE)))
        self.rehearse, self.folder = self.job.rehearse, Path(self.job.folder)
        self.device = "cpu" if self.rehearse else "cuda"
        self._events = Path(self.job.events).open("a", buffering=1)  # noqa: SIM115
        self._turns = Turns(self.folder)
        self._allowance = 0.0
        faulthandler.enable()
        signal.alarm(int(self.job.seconds_left) + 5)  # in case the supervisor is killed

    def serve(self, cases: Iterable[Case], probe: Callable[[], None] | None = None) -> None:
        """`probe` raises if a case has left the process unfit for the next."""
        cases = list(cases)
        listed = {case.name: dict(case.facts) for case in cases}
        if len(listed) < len(cases):
            self.report_problem("two cases have the same name")
        self._send("listed", cases=listed)
        for case in cases:
            claim = self.folder / hashlib.sha256(case.name.encode()).hexdigest()
            if claim.exists():
                continue
            self._wait(self._turns.wait_to_prepare, case.seconds)
            try:
                claim.touch(exist_ok=False)
            except FileExistsError:
                continue
            self._run(case, probe or probe_cuda)
        self._turns.leave()
        print(f"\n{CASE_MARK}", flush=True)
        self._send("done")
        self._watch(15)

    def note(self, **facts: Any) -> None:
        """Records these for the running case now, however it ends."""
        self._send("noted", facts=facts)

    def report_problem(self, text: str) -> None:
        self._send("problem", text=text)

    def wait_to_prepare(self) -> None:
        """Gives up the card. The case's allowance starts again."""
        self._wait(self._turns.wait_to_prepare, self._allowance)

    def wait_to_time(self) -> None:
        """Takes the card and the host for this worker alone, until the case ends or prepares."""
        self._wait(self._turns.wait_to_time, self._allowance)

    def _run(self, case: Case, probe: Callable[[], None]) -> None:
        print(f"\n{CASE_MARK}{case.name}", flush=True)
        self._send("started", case=case.name)
        try:
            self._inject_faults(case.name)
            outcome = {"status": PASSED, **(case.run() or {})}
        except Skip as reason:
            outcome = {"status": SKIPPED, "reason": str(reason)[:300]}
        except Exception as error:
            outcome = _failure(error)
        try:
            probe()
        except Exception as error:
            # The first error says more than the broken context's.
            self._send("ended", facts=outcome if outcome["status"] == FAILED else _failure(error))
            os._exit(1)  # tearing down a broken context can hang
        self._send("ended", facts=outcome)

    def _inject_faults(self, name: str) -> None:
        faults = {fault for text, fault in self.job.faults.items() if text in name}
        if "fail" in faults:
            raise Failure("an injected failure")
        if "crash" in faults:
            signal.raise_signal(signal.SIGKILL)
        if "hang" in faults:
            self._watch(0.5)
            time.sleep(self.job.seconds_left + 5)

    def _wait(self, for_turn: Callable[[], None], allowance: float) -> None:
        """Time spent on others' cases does not count against this one."""
        self._watch(self.job.seconds_left + 5)
        for_turn()
        self._watch(allowance)

    def _watch(self, seconds: float) -> None:
        """The supervisor ends this process after `seconds`. Just before, it logs where it is."""
        self._allowance = seconds
        faulthandler.dump_traceback_later(0.9 * seconds)
        self._send("watch", seconds=seconds)

    def _send(self, event: str, **fields: Any) -> None:
        self._events.write(json.dumps({"event": event, **fields}) + "\n")


def probe_cuda() -> None:
    """A bad address breaks every later call, and a failed capture every later random number."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.rand(1, device="cuda").item()
        torch.cuda.empty_cache()  # for the other workers


def _failure(error: Exception) -> Record:
    if isinstance(error, Failure):
        print(error, flush=True)
        return {"status": FAILED, "reason": str(error)[-1000:]}
    traceback.print_exception(error)
    return {"status": FAILED, "reason": f"{type(error).__name__}: {error}"[:1000]}
