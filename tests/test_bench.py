"""`python -m fusedformer bench`"""

import json
import sys

import pytest
import transformers
from typer.testing import CliRunner

from fusedformer.cli import timing
from fusedformer.cli.app import app
from fusedformer.cli.texts import choose_texts

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "mill", "river", "café"]
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
TEXT = SMALL | {"vocab_size": len(WORDS), "max_position_embeddings": 40}


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)


def bench(*arguments):
    return CliRunner().invoke(
        app, ["bench", "--rounds=1", *map(str, arguments)], catch_exceptions=False
    )


def saved(folder, head, **options):
    cls = getattr(transformers, head)
    cls(cls.config_class(**options)).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}).save_pretrained(
        folder
    )
    return folder


def results_for(tmp_path, *arguments):
    result = bench(*arguments, "--json", tmp_path / "results.json")
    assert result.exit_code == 0, result.output
    return result.output, json.loads((tmp_path / "results.json").read_text())["results"]


def test_without_a_model(tmp_path):
    output, (row,) = results_for(tmp_path, "--only", "of 6 tokens", "--no-ops")
    assert f"{row['speedup']:.2f}×" in output
    assert row["largest_difference"] < 1e-4


def test_a_folder_with_a_users_texts_and_a_chart(tmp_path):
    folder = saved(tmp_path / "$x^$ [red]", "BertForSequenceClassification", **TEXT)
    (texts := tmp_path / "texts.txt").write_text("the mill\n" + "river " * 500)
    output, rows = results_for(
        tmp_path, folder, "--texts", texts, "--chart", tmp_path / "chart.png"
    )
    assert [row["size"] for row in rows] == ["batch of 1", "batch of 16"]
    assert all(row["largest_difference"] < 1e-5 for row in rows)
    assert 0 < rows[1]["fused_mb"] < rows[1]["eager_mb"]
    exact, *rounded = rows[1]["precisions"]
    assert [x["precision"] for x in (exact, *rounded)] == ["float32", "bfloat16", "int8"]
    assert exact["error"] == 0
    assert all(0 < x["error"] < 0.05 and f"{x['error']:.1%}" in output for x in rounded)
    assert "bert.encoder.layer.* (2): fused" in output
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("head", "options", "generates"),
    [
        ("BertForQuestionAnswering", TEXT, False),
        ("GPT2LMHeadModel", TEXT | {"bos_token_id": 2, "eos_token_id": 3}, True),
        (
            "T5ForConditionalGeneration",
            {"d_model": 32, "d_ff": 48, "num_layers": 1, "decoder_start_token_id": 0},
            True,
        ),
        ("ViTForImageClassification", SMALL | {"image_size": 32}, False),
    ],
)
def test_each_kind_of_model(tmp_path, head, options, generates):
    _, rows = results_for(
        tmp_path, saved(tmp_path, head, **options), "--batch-size=3", "--skip-padding"
    )
    assert [row.get("same_tokens") for row in rows] == [None] * 2 + [True] * 2 * generates
    assert all(row["largest_difference"] < 1e-4 for row in rows[:2])


@pytest.mark.pretrained
def test_a_sentence_encoder_from_the_hub(tmp_path):
    output, rows = results_for(tmp_path, "sentence-transformers/all-MiniLM-L6-v2")
    assert [row["case"] for row in rows] == ["encode"] * 2
    assert "padding is skipped in encode" in output


def test_a_model_with_nothing_to_fuse_says_so(tmp_path):
    convolutions = {"image_size": 16, "embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    output, _ = results_for(tmp_path, saved(tmp_path, "ResNetModel", **convolutions))
    assert "nothing is fused" in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_file_as_editors_save_it(tmp_path, encoding, ending):
    lines = ["Le café est fermé cet été.", "The mill is by the river."]
    (path := tmp_path / "texts").write_bytes(
        ending.join([lines[0], "", lines[1], ""]).encode(encoding)
    )
    assert sorted(choose_texts(path, 2, encoding if encoding == "cp1252" else None)) == lines


def test_a_file_that_is_cut_inside_a_character(tmp_path):
    (path := tmp_path / "texts").write_bytes("今天天气很好\n我爱大红袍".encode()[:-1])
    assert sorted(choose_texts(path, 2)) == ["今天天气很好", "我爱大红"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Größe und Maß\nÜber die Brücke", "cp1252"), ("今天天气很好\n我爱大红袍", "gbk")],
)
def test_an_older_encoding_is_never_guessed(tmp_path, text, encoding):
    (path := tmp_path / "texts").write_bytes(text.encode(encoding))
    result = bench(".", "--texts", path)
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert "Name its encoding, as in --encoding" in result.output
    assert sorted(choose_texts(path, 2, encoding)) == text.split("\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--no-models", "--only", "nothing"], "no case matches"),
        (["--json", "missing/results.json"], "no folder missing"),
        (["--json", "."], "is a folder"),
        (["--chart", "chart.doc"], "must end in"),
        (["--texts", "empty.txt"], "need a MODEL"),
        (["./missing"], "cannot load './missing'"),
        (["."], "cannot load '.'"),
        ([".", "--device", "tpu"], "no device 'tpu'"),
        ([".", "--texts", "empty.txt"], "empty.txt has no texts"),
        ([".", "--texts", "missing.txt"], "cannot read missing.txt"),
        ([".", "--texts", "empty.txt", "--encoding", "runes"], "no encoding 'runes'"),
        ([".", "--texts", "binary"], "not a text file"),
        ([".", "--texts", "huge.txt"], "larger than 50 MB"),
        ([".", "--texts", "empty.txt", "--json", "empty.txt"], "would replace the texts"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text(" \n\n")
    (tmp_path / "binary").write_bytes(bytes(range(256)) * 9)
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(10**9)
    result = bench(*arguments)
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert message in result.output


def test_damaged_weights_get_one_line(tmp_path):
    (saved(tmp_path, "BertModel", **TEXT) / "model.safetensors").write_bytes(b"cut short")
    result = bench(tmp_path)
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)


@pytest.mark.parametrize(
    ("module", "option"), [("transformers", "."), ("matplotlib", "--chart=a.png")]
)
def test_a_missing_extra_gets_one_line(monkeypatch, module, option):
    monkeypatch.setitem(sys.modules, module, None)
    assert bench(option).output.endswith(f'needs {module}: pip install "fusedformer[bench]"\n')
