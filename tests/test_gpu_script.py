import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("stage", ["ops", "models", "tune"])
def test_a_rehearsal_on_the_cpu(stage, tmp_path):
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, stage, "--rehearse", "--commit=abc", f"--output={tmp_path}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / f"{stage}.json").read_text())
    assert (report["passed"], report["commit"]) == (True, "abc")
    if stage == "tune":
        assert len(json.loads((tmp_path / "tiles.json").read_text())["sm_90"]) == 36
        assert not [line for line in report["ending"] if "Error" in line]
    else:
        assert all(len(row["ms"]) >= 2 for row in report["results"])
