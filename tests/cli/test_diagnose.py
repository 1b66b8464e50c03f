from pathlib import Path

import pytest
from support.families import FAMILIES
from support.pretrained import write_model, write_sentences
from support.toy_tasks import SMALL, write_reviews
from typer.testing import CliRunner

from tidnorm import InputError, convert, diagnose
from tidnorm.cli import app
from tidnorm.integrations.transformers.loading import load_pretrained
from tidnorm.integrations.transformers.text import text_batches
from tidnorm.report.text import percent

MODEL = "out/models/bn-post-0"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tidnorm(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_model_from_compare_is_diagnosed_in_the_terminal_and_on_a_page(monkeypatch):
    write_reviews(Path("reviews.csv"))
    Path("small.toml").write_text("".join(f"{name} = {value!r}\n" for name, value in SMALL.items()))
    tidnorm(
        "compare", "reviews.csv", "--config", "small.toml", "--norms", "bn", "--steps", "6", "--out", "out"
    )
    printed = tidnorm("diagnose", MODEL, "reviews.csv", "--batches", "4", "--html", "page.html")
    assert all(part in printed for part in ("Gap:", "Eval loss:", "Share of gap", "What to do"))
    assert "Conditioning by layer" in Path("page.html").read_text()
    assert "Share of gap" not in tidnorm("diagnose", MODEL, "reviews.csv", "--no-experiments")

    Path("renamed.csv").write_text(Path("reviews.csv").read_text().replace(",dog", ",hound"))
    result = CliRunner().invoke(app, ["diagnose", MODEL, "renamed.csv", "--no-experiments"])
    assert "does not know the labels 'hound'" in result.stderr
    assert ("Gap:" in result.stdout, "loss" in result.stdout) == (True, False)

    def closed_pipe(text):
        raise BrokenPipeError

    monkeypatch.setattr("tidnorm.report.terminal.print_text", closed_pipe)
    CliRunner().invoke(app, ["diagnose", MODEL, "reviews.csv", "--no-experiments", "--html", "piped.html"])
    assert Path("piped.html").exists()


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_a_converted_hugging_face_model_is_diagnosed_on_a_text_file(name):
    model = convert(FAMILIES[name].build(), "bn").train()
    model(**FAMILIES[name].batch())[0].square().mean().backward()
    write_model("model", lambda: model)
    text = write_sentences(Path("text.txt"))
    printed = tidnorm("diagnose", "model", "text.txt", "--batches", "3", "--html", "page.html")
    pretrained = load_pretrained("model")
    expected = diagnose(pretrained.model, text_batches(pretrained, text, 3), experiments=False)
    assert expected.gap > 0 and f"Gap: {percent(expected.gap)}" in printed
    assert all(layer in Path("page.html").read_text() for layer in expected.layers)


def test_a_stock_hugging_face_model_has_no_gap():
    write_model("model", FAMILIES["bert"].build)
    write_sentences(Path("text.txt"))
    assert "no train/eval gap" in tidnorm("diagnose", "model", "text.txt", "--batches", "2")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([MODEL, "--html", "mine.html"], "--overwrite"),
        ([MODEL, "--html", ".", "--overwrite"], "is a folder"),
        (["some/model"], "not a model's folder"),
        ([MODEL, "mine.html"], "is not a folder"),
    ],
)
def test_mistakes_are_explained_and_nothing_is_overwritten(arguments, message):
    Path("mine.html").write_text("mine")
    with pytest.raises(InputError, match=message):
        tidnorm("diagnose", *arguments)
    assert Path("mine.html").read_text() == "mine"
