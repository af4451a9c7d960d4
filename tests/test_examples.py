import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
import typer

from conformance import kernel_calls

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
@pytest.mark.exhaustive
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


def labels(path):
    return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]


@pytest.mark.pretrained
def test_the_attention_map_shows_the_models_weights_and_tokens(tmp_path, no_reference):
    name, script = "google-bert/bert-base-multilingual-cased", example("attention_map")
    with kernel_calls() as calls:
        tokens, weights = script["attention_weights"]("我爱大红袍", name)
    assert tokens == ["[CLS]", *"我爱大红袍", "[SEP]"]
    assert calls == [("softmax_direct", (1, 12, 7, 7))] * 12
    stock = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    ids = transformers.AutoTokenizer.from_pretrained(name)("我爱大红袍", return_tensors="pt")
    torch.testing.assert_close(weights, torch.cat(stock(**ids, output_attentions=True).attentions))

    script["main"]("我爱大红袍", name, 11, tmp_path / "map.svg")
    assert all(labels(tmp_path / "map.svg").count(token) == 2 * 12 for token in tokens)
    with pytest.raises(typer.BadParameter, match="has layers 0 to 11, but not 12"):
        script["main"]("我爱大红袍", name, 12, tmp_path / "map.svg")


def test_the_attention_map_shows_any_token_as_plain_text(tmp_path):
    tokens = ["$", "$$", "$x^$", r"\$", "<b>&", "नम"]
    example("attention_map")["draw"](tokens, torch.rand(1, 6, 6), "$a$", tmp_path / "map.svg")
    assert {*tokens, "$a$"} <= set(labels(tmp_path / "map.svg"))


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
