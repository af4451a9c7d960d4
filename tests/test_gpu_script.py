"""The GPU script, rehearsed on the CPU."""

import json
import subprocess
import sys
import tarfile
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fusedformer as ff
from benchmarks.gpu import paths, sanitizer
from benchmarks.gpu.results import new_stage, verdict
from benchmarks.gpu.run import allowance
from benchmarks.gpu.stages import PARTS, STAGES
from benchmarks.gpu.supervisor import Supervisor
from benchmarks.gpu.worker import CASE_MARK, Failure, Job
from benchmarks.gpu.workers import build
from benchmarks.gpu.workers.answers import require_same
from benchmarks.gpu.workers.op_workloads import Problems, workloads
from fusedformer.backends import GPU_DEFAULTS
from fusedformer.ops.op import Op

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux")


def script(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu", *map(str, arguments)]
    return subprocess.run(command, cwd=paths.ROOT, capture_output=True, text=True)


def statuses(stage):
    return {name: case["status"] for name, case in stage["cases"].items()}


@pytest.mark.exhaustive
def test_a_rehearsal_with_faults_and_its_adoption(tmp_path):
    pytest.importorskip("triton")
    stages = ["check", "cuda-tests", "inference", "training", "ops", "tune"]
    faults = {
        "cuda-tests": ("hang", "17-7-33", "hung"),
        "check": ("fail", "cuda, bfloat16, softmax", "failed"),
        "ops": ("fail", "qkv 4×16, training: triton", "failed"),
    }
    run = script(
        *("run", "--rehearse", "--workers=1", "--minutes=60", f"--output={tmp_path}"),
        *(f"--stage={name}" for name in stages),
        *(f"--inject={fault}:{text}" for fault, text, _ in faults.values()),
    )
    assert run.returncode == 1, run.stdout + run.stderr
    archive, file = sorted(tmp_path.iterdir())
    found = json.loads(file.read_text())["stages"]
    for name, stage in found.items():
        unusual = {k: v for k, v in statuses(stage).items() if v not in ("passed", "skipped")}
        _, text, status = faults.get(name, ("", "", None))
        assert [(text in case, x) for case, x in unusual.items()] == [(True, status)] * bool(
            status
        ), run.stdout
        assert stage["status"] == ("failed" if status else "passed"), run.stdout
    assert list(found) == ["build", *stages]
    for model in ("", "ModernBERT, ", "Llama, "):
        assert found["training"]["cases"][f"{model}2 sentences: fused"]["share_of_tolerance"] > 0
    with tarfile.open(archive) as logs:
        assert b"an injected failure" in logs.extractfile("ops/worker-1.log").read()
        assert "cuda-tests/worker-2.log" in logs.getnames()

    refused = script("adopt", file)
    assert refused.returncode == 1
    assert "a rehearsal's times mean nothing" in refused.stderr

    root = tmp_path / "root"
    adopted = script("adopt", file, f"--root={root}")
    assert adopted.returncode == 0, adopted.stderr
    before, after = (json.loads((x / paths.DEFAULTS).read_text()) for x in (paths.ROOT, root))
    table = after["measured"]["9.0"]
    assert after["backends"] == before["backends"]
    assert table.keys() == before["backends"].keys()
    assert set(table["softmax"]["small"]) == {"triton", "torch"}
    assert set(table["qkv"]["small"]) == {"cuda", "cublas", "torch"}
    assert table["feed_forward"].keys() >= {"small", "half"}
    page = (root / paths.PAGE).read_text(encoding="utf-8")
    assert "Measured on no card (a rehearsal)" in page
    for stage in ("inference", "training", "ops"):
        assert f"(gpu-{stage}.png)" in page
        assert (root / "docs" / f"gpu-{stage}.png").exists()


def test_a_budget_that_ends_before_anything_has_run(tmp_path):
    run = script("run", "--part=1", "--rehearse", "--minutes=0.001", f"--output={tmp_path}")
    assert run.returncode == 1
    assert sorted(x.name for x in tmp_path.iterdir()) == ["part-1-logs.tar.gz", "part-1.json"]
    stages = json.loads((tmp_path / "part-1.json").read_text())["stages"]
    assert {name: x["status"] for name, x in stages.items()} == dict.fromkeys(
        ["build", *PARTS[1]], "not reached"
    )
    assert "found no card" in script("adopt", tmp_path / "part-1.json").stderr


def test_the_parts_cover_the_stages_in_order():
    assert [name for part in PARTS.values() for name in part] == list(STAGES)


def test_the_workloads_reach_every_entry_of_the_backend_table(monkeypatch):
    class Seen(Exception):
        pass

    def stop(op, *args):
        raise Seen(op.table_entry(args))

    # At their real sizes, in memory that is never touched.
    monkeypatch.setattr(
        Problems, "random", lambda self, *shape, scale=1: torch.empty(shape, dtype=self.dtype)
    )
    monkeypatch.setattr(Op, "run", stop)
    entries = set()
    for load in workloads("cpu", tiny=False):
        problem = load.make()
        with ff.backend("torch"), pytest.raises(Seen) as seen:
            problem.fused(*(x.requires_grad_(load.training) for x in problem.inputs))
        entries.add(seen.value.args[0])
    assert entries == {(op, kind) for op, kinds in GPU_DEFAULTS.items() for kind in kinds}


def test_unused_time_rolls_on():
    stages = [STAGES[name] for name in PARTS[1]]
    assert allowance(stages, 100) < allowance(stages[1:], 100) < allowance(stages[2:], 100) == 100


def supervise(folder, program, workers=1, seconds=300, faults=None):
    """`program` is a worker's, which needs no torch and so starts at once."""
    start = "import os, subprocess, time\nfrom benchmarks.gpu.worker import *\nworker = Worker()\n"
    command = [sys.executable, "-c", start + textwrap.dedent(program)]
    stage, job = new_stage(), Job(str(folder), "", seconds, True, False, faults or {})
    Supervisor(stage, command, {}, job).run(workers, lambda: None)
    return stage


@pytest.mark.parametrize("workers", [1, 3])
def test_a_case_costs_only_itself(tmp_path, workers):
    program = """
        poison = []
        def probe():
            assert not poison, "a broken context"
        def case(name):
            return Case(name, lambda: poison.append(1) if name == "d" else None)
        worker.serve(map(case, "abcde"), probe)
    """
    stage = supervise(tmp_path, program, workers, faults={"a": "fail", "b": "crash", "c": "hang"})
    assert list(statuses(stage).values()) == ["failed", "crashed", "hung", "failed", "passed"]
    assert "a broken context" in stage["cases"]["d"]["reason"]
    assert not stage["problems"]


def test_an_expiring_budget_keeps_what_was_done_and_leaves_no_process(tmp_path):
    program = """
        def slow():
            worker.note(child=subprocess.Popen(["sleep", "600"], preexec_fn=os.setpgrp).pid)
            time.sleep(600)
        worker.serve([Case("quick", dict), Case("slow", slow), Case("late", dict)])
    """
    stage = supervise(tmp_path, program, seconds=5)
    assert statuses(stage) == {"quick": "passed", "slow": "cut short", "late": "not reached"}
    assert verdict(stage) == "incomplete"
    # A dead process has no command line, even if nothing has reaped it.
    state = Path(f"/proc/{stage['cases']['slow']['child']}/cmdline")
    for _ in range(600):
        try:
            if not state.read_bytes():
                break
        except OSError:
            break
        time.sleep(0.05)
    else:
        pytest.fail("the worker's child is still running")


def test_nothing_else_runs_while_a_case_is_timed(tmp_path):
    program = """
        def span():
            start = time.monotonic()
            time.sleep(0.02)
            return start, time.monotonic()
        def run():
            prepared = span()
            worker.wait_to_time()
            return {"prepared": prepared, "timed": span()}
        worker.serve(Case(str(number), run) for number in range(20))
    """
    cases = supervise(tmp_path, program, workers=3)["cases"].values()
    assert len(cases) == 20
    for case in cases:
        spans = [x["prepared"] for x in cases] + [x["timed"] for x in cases if x is not case]
        start, end = case["timed"]
        assert all(other[1] <= start or end <= other[0] for other in spans)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("raise ImportError('no such library')", "failed"),
        ("worker.serve([])", "not reached"),
        ("def skip(): raise Skip\nworker.serve([Case('cuda', skip), Case('x', dict)])", "failed"),
        ("worker.serve([Case('cuda', dict)])", "passed"),
    ],
    ids=["no worker", "no cases", "all skipped", "one ran"],
)
def test_a_stage_in_which_nothing_ran_does_not_pass(tmp_path, program, expected):
    assert verdict(supervise(tmp_path, program), proof="cuda") == expected


def test_a_build_that_loses_cuda_fails_but_leaves_the_rest(tmp_path, monkeypatch):
    (tmp_path / "setup.py").write_text(
        "import os\nassert 'CUDA=OFF' in os.environ['CMAKE_ARGS']\n"
        "open('built', 'w').write(os.environ['TORCH_CUDA_ARCH_LIST'])"
    )
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Failure, match="compiles only without CUDA"):
        build.compile_in_place("9.0", tmp_path)
    assert (tmp_path / "built").read_text() == "9.0"


def test_a_build_without_cuda_is_a_failure(monkeypatch):
    monkeypatch.setattr("fusedformer.backends.cuda_library.path", None)
    with pytest.raises(Failure, match="NO CUDA BACKEND"):
        build.require_cuda_backend(SimpleNamespace(rehearse=False))


def test_a_sanitizers_report_is_laid_to_the_running_case():
    log = f"""========= COMPUTE-SANITIZER
============================= test session starts ==============================
{CASE_MARK}clean
{CASE_MARK}faulty
.========= Invalid __global__ read of size 16 bytes
=========
{CASE_MARK}
========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)
========= ERROR SUMMARY: 1 error
"""
    assert list(sanitizer.findings(log)) == [
        ("faulty", "Invalid __global__ read of size 16 bytes"),
        (None, "ERROR SUMMARY: 1 error"),
    ]


@pytest.mark.parametrize("error", [0.5, torch.nan])
def test_a_wrong_answer_is_not_timed(error):
    exact = torch.randn(100)
    right = exact.bfloat16()
    assert require_same([right], [right], [exact]) <= 1
    with pytest.raises(Failure, match="differs from the unfused answer"):
        require_same([right, right + 2 * error], [right] * 2, [exact] * 2)
