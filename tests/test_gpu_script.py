import json
import subprocess
import sys
from pathlib import Path

import pytest

from fusedformer import backends

pytest.importorskip("triton")


def rehearse(stages, folder):
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, *stages, "--rehearse", "--commit=abc", f"--output={folder}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    reports = [json.loads((folder / f"{stage}.json").read_text()) for stage in stages]
    assert {(report["passed"], report["commit"]) for report in reports} == {(True, "abc")}
    return reports


def test_a_rehearsal_of_the_benchmarks(tmp_path):
    stages = [kind + end for kind in ("ops", "models", "training") for end in ("", "-compiled")]
    for stage, report in zip(stages, rehearse(stages, tmp_path), strict=True):
        assert (tmp_path / f"{stage}.png").exists()
        for row in report["results"]:
            assert [name for name in row["contenders"] if not name.startswith("fused")]
            # On a CPU these lack some of their kernels.
            assert all(name.startswith(("SDPA", "Flex")) for name in row["errors"]), row["errors"]
    table = json.loads((tmp_path / "gpu_defaults.json").read_text())["backends"]
    # The CPU's kernels stood in for CUDA's, and Triton was interpreted.
    assert {kinds["small"] for kinds in table.values()} == {"cuda"}
    assert table["attention"]["half"] == backends.GPU_DEFAULTS["attention"]["half"]


def test_a_rehearsal_of_tuning(tmp_path):
    (report,) = rehearse(["tune"], tmp_path)
    assert len(json.loads((tmp_path / "tiles.json").read_text())["sm_90"]) == 36
    assert not [line for line in report["ending"] if "Error" in line]
