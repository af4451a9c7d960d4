"""What the GPU script concludes from results, which here are made up."""

import json

import pytest

from benchmarks.gpu import paths
from benchmarks.gpu.adoption import decisions, tables
from benchmarks.gpu.adoption.adopt import adopt_results
from benchmarks.gpu.adoption.evidence import Evidence, UnusableResults
from benchmarks.gpu.results import FORMAT, new_stage, verdict


@pytest.fixture
def save(tmp_path):
    def save(stages, card="H100"):
        facts = {"status": "passed", "name": card, "capability": "9.0", "versions": {}}
        records = {
            name: new_stage() | {"cases": cases}
            for name, cases in {"build": {"card": facts}, **stages}.items()
        }
        for record in records.values():
            record["status"] = verdict(record)
        started = len(list(tmp_path.iterdir()))
        document = {"format": FORMAT, "started": started, "source": "abc", "rehearsal": False}
        path = tmp_path / f"{started}.json"
        path.write_text(json.dumps(document | {"stages": records}))
        return path

    return save


def timed(*rows, **facts):
    """Each row gives contenders a time, or a status."""
    return {
        f"{index}: {name}": {"workload": str(index), "contender": name, **facts}
        | ({"status": x} if isinstance(x, str) else {"status": "passed", "ms": x, "wall_ms": x})
        for index, row in enumerate(rows)
        for name, x in row.items()
    }


def checked(op="softmax", **statuses):
    return {name: {"status": x, "backend": name, "op": op} for name, x in statuses.items()}


FAST = {"cuda": 1, "triton": 2, "torch": 3}


@pytest.mark.parametrize(
    ("cuda_check", "rows", "expected"),
    [
        ("passed", [FAST], ["cuda", "triton", "torch"]),
        ("failed", [FAST], ["triton", "torch"]),
        ("hung", [FAST], ["triton", "torch"]),
        ("not reached", [FAST], None),
        ("passed", [FAST, FAST | {"cuda": 3.5}], ["triton", "torch", "cuda"]),
        ("passed", [FAST, FAST | {"cuda": "crashed"}], ["triton", "torch"]),
        ("passed", [FAST, FAST | {"cuda": "cut short"}], None),
        ("passed", [FAST | {"torch": "failed"}], None),
    ],
)
def test_rankings(save, cuda_check, rows, expected):
    files = [
        save({"check": checked(cuda=cuda_check, triton="passed")}),
        save({"ops": timed(*rows, entry=["softmax", "half"])}),
    ]
    table = decisions.backend_table(Evidence(files), {})
    assert table == ({"softmax": {"half": expected}} if expected else {})


@pytest.mark.parametrize(("fused", "expected"), [(1, ["cuda", "torch"]), (3, ["torch", "cuda"])])
def test_a_whole_layers_gain_outweighs_one_ops_loss(save, fused, expected):
    stages = {
        "check": checked("linear", cuda="passed"),
        "inference": timed({"fused": fused, "Hugging Face SDPA": 2}, shape="query"),
        "ops": timed({"cuda": 2, "torch": 1}, entry=["linear", "small"]),
    }
    assert decisions.backend_table(Evidence([save(stages)]), {}) == {"linear": {"small": expected}}


def test_a_backend_that_was_not_built_has_not_lost(save):
    ops = timed(FAST | {"cuda": "failed"}, entry=["softmax", "half"])
    ops["0: cuda"]["is_missing"] = True
    evidence = Evidence([save({"check": checked(triton="passed"), "ops": ops})])
    assert decisions.backend_table(evidence, {}) == {}


def test_times_without_checks_rank_nothing(save):
    evidence = Evidence([save({"ops": timed(FAST, entry=["softmax", "half"])})])
    assert decisions.backend_table(evidence, {}) == {}


def test_a_failed_check_takes_a_backend_out_of_an_earlier_ranking(save):
    files = [save({"check": checked(cuda=status)}) for status in ("passed", "failed")]
    table = decisions.backend_table(Evidence(files[::-1]), {"softmax": {"half": ["cuda", "torch"]}})
    assert table == {"softmax": {"half": ["torch"]}}


@pytest.mark.parametrize(
    ("compiled", "expected"),
    [(2.5, "2.50× | Yes"), (1.5, "1.50× | No"), ("not reached", " | Not measured")],
)
def test_a_target_is_judged_against_every_peer(save, compiled, expected):
    row = {
        "fused": 1,
        "Hugging Face SDPA": 4,
        "torch.compile": 3,
        "torch.compile, graphs": compiled,
    }
    text = tables.targets(Evidence([save({"inference": timed(row, shape="ragged")})]))
    assert f"| Ragged batches, inference | 2.00× | {expected} |" in text


def test_a_better_tile_changes_one_line(save, tmp_path):
    before = (paths.ROOT / paths.TILES).read_text()
    entry = {"architecture": "sm_90", "before": None, "best": [16, 16, 4, 1, 32]}
    adopt_results([save({"tune": {"linear half": {"status": "cut short", **entry}}})], tmp_path)
    after = (tmp_path / paths.TILES).read_text()
    lines = zip(before.splitlines(), after.splitlines(), strict=True)
    assert [new for old, new in lines if old != new] == ['  "linear half": [16, 16, 4, 1, 32],']


def test_files_that_cannot_be_adopted(save):
    with pytest.raises(UnusableResults, match="different cards"):
        Evidence([save({}), save({}, card="T4")])
    for name in (paths.PAGE, paths.TILES):
        with pytest.raises(UnusableResults, match="not a JSON file that `run` wrote"):
            Evidence([paths.ROOT / name])
