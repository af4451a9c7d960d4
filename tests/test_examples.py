import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.pretrained
def test_demo(capsys, no_reference):
    example("demo")["main"]()
    differences = re.findall(r"\d\.\de-\d\d", capsys.readouterr().out)
    assert len(differences) == 2
    assert all(0 < float(difference) < 1e-4 for difference in differences)


def test_the_translator_learns_to_decode(capsys, no_reference):
    example("translate")["main"]()
    assert re.search(r"(\d+) of \1 correct\n.* -> \w+ und \w+", capsys.readouterr().out)


@pytest.mark.pretrained
def test_fine_tuning_follows_the_unfused_loss_curve(no_reference):
    train = example("finetune")["train"]
    config = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    stock, fused = (
        train("sentence-transformers/all-MiniLM-L6-v2", 100, fuse, **config)
        for fuse in (False, True)
    )
    assert len(fused) == 100
    assert fused == pytest.approx(stock, abs=1e-3)
    assert sum(fused[-10:]) < sum(fused[:10]) / 2


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "page", ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
)
def test_the_docs_code_runs(page):
    scope = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(code, scope)
    for target in re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text()):
        assert (ROOT / page).parent.joinpath(target).exists()
