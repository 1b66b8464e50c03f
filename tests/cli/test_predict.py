from pathlib import Path

import pytest
from PIL import Image
from support.toy_tasks import toy_data, toy_examples, toy_settings
from typer.testing import CliRunner

from tidnorm import InputError
from tidnorm.cli import app
from tidnorm.experiments.run import run

FIRST_FORMAT = Path(__file__).parents[1] / "golden/trained_v1"


def predict(*arguments, stdin=None):
    command = ["predict", *map(str, arguments)]
    return CliRunner().invoke(app, command, input=stdin, catch_exceptions=False)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("tag", "red/O blue/B-AFTER black/B-AFTER white/O grey/O"),
        ("translate", "rouge bleu noir blanc gris"),
    ],
)
def test_models_saved_in_the_first_format_still_predict(task, expected, tmp_path):
    (tmp_path / "lines.txt").write_bytes(b"\xef\xbb\xbf\r\nred blue  black white grey\r\n")
    assert predict(FIRST_FORMAT / task, tmp_path / "lines.txt").stdout == f"\n{expected}\n"


def test_a_cut_line_is_reported_apart_from_the_output():
    result = predict(FIRST_FORMAT / "translate", stdin="red " * 100)
    assert len(result.stdout.splitlines()) == 1
    assert "1 of 1 sources are cut to max_length" in result.stderr


def test_control_characters_stay_text():
    assert "\\x1b" in predict(FIRST_FORMAT / "tag", stdin="red\x1b[2J\n").stdout


def test_the_output_is_utf8_in_any_locale():
    result = CliRunner(charset="ascii").invoke(app, ["predict", str(FIRST_FORMAT / "tag")], "体".encode())
    assert result.stdout_bytes.startswith("体/".encode())


def test_an_empty_file_is_an_error_and_empty_standard_input_is_not(tmp_path):
    (tmp_path / "lines.txt").touch()
    with pytest.raises(InputError, match=r"lines\.txt is empty"):
        predict(FIRST_FORMAT / "tag", tmp_path / "lines.txt")
    assert predict(FIRST_FORMAT / "tag", stdin="").exit_code == 0


def test_pictures_are_named_with_their_labels(tmp_path):
    run(toy_data("image"), toy_settings("image", norm="ln"), tmp_path / "model")
    (tmp_path / "new").mkdir()
    pictures = toy_examples("image", 4)
    for index, picture in enumerate(pictures):
        Image.fromarray(picture.pixels).resize((20, 20)).save(tmp_path / f"new/{index}.png")
    lines = predict(tmp_path / "model", tmp_path / "new").stdout.splitlines()
    assert lines == [f"{index}.png\t{picture.label}" for index, picture in enumerate(pictures)]
    with pytest.raises(InputError, match="classifies pictures"):
        predict(tmp_path / "model", stdin="text")
