"""The stages in order of value, and how three commands divide them."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.gpu import sanitizer
from benchmarks.gpu.paths import INTERPRETER, KERNEL_VARIANT_TESTS, OWN_TESTS, REHEARSED_TESTS


@dataclass(frozen=True)
class Stage:
    name: str
    share: int  # of the time that is left, relative to the stages after it
    worker: str  # a module in `workers`
    arguments: tuple[str, ...] = ()
    rehearsal_arguments: tuple[str, ...] | None = None
    most_workers: int = 16  # that fit in 80 GB of the card's memory
    sanitizer_tool: str | None = None
    # Text in the name of a case that must pass, lest other cases hide that all such were skipped.
    proof: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)

    def command(self, rehearse: bool) -> list[str]:
        module = f"benchmarks.gpu.workers.{self.worker}"
        if rehearse:
            launcher = INTERPRETER if self.worker in ("check", "ops", "tune") else "-m"
            return [sys.executable, launcher, module, *(self.rehearsal_arguments or self.arguments)]
        prefix = sanitizer.prefix(self.sanitizer_tool) if self.sanitizer_tool else []
        return [*prefix, sys.executable, "-m", module, *self.arguments]


def _tests(
    keywords: str, marks: str = "not large", path: str = "tests", seconds_each: int = 90
) -> tuple[str, ...]:
    chosen = "-k", keywords, "-m", f"{marks} and not pretrained"
    return str(seconds_each), path, f"--ignore-glob={OWN_TESTS}", *chosen


# What a rehearsal runs in place of any tests.
_A_FEW_TESTS = _tests("cpu-baseline and float32", path=REHEARSED_TESTS)


def _sanitized(tool: str) -> Stage:
    return Stage(
        tool,
        2,
        "tests",
        # That test asks for 4 TB.
        _tests("cuda-gpu and not allocation", path=KERNEL_VARIANT_TESTS, seconds_each=300),
        _A_FEW_TESTS,
        sanitizer_tool=tool,
        # Without torch's cache of memory, each tensor has bounds that the tool knows.
        environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )


BUILD = Stage("build", 0, "build", most_workers=1)
STAGES = {
    stage.name: stage
    for stage in (
        Stage("check", 2, "check"),
        Stage(
            "cuda-tests",
            4,
            "tests",
            _tests("gpu and not triton-gpu"),
            _A_FEW_TESTS,
            proof="cuda-gpu",
        ),
        Stage("inference", 5, "models", ("inference",)),
        Stage("training", 4, "models", ("training",), most_workers=3),
        Stage("ops", 5, "ops", most_workers=8),
        Stage("triton-tests", 5, "tests", _tests("triton-gpu"), _A_FEW_TESTS),
        Stage(
            "large-tests",
            1,
            "tests",
            _tests("gpu", "large"),
            _A_FEW_TESTS,
            most_workers=6,
        ),
        _sanitized("memcheck"),
        _sanitized("racecheck"),
        Stage("tune", 3, "tune"),
    )
}
PARTS = {
    1: ["check", "cuda-tests", "inference"],
    2: ["training", "ops"],
    3: ["triton-tests", "large-tests", "memcheck", "racecheck", "tune"],
}
