"""`tidnorm distill`, and the commands that take its result."""

import json

import pytest
from support.families import FAMILIES
from support.pretrained import write_model, write_sentences
from typer.testing import CliRunner

import tidnorm
from tidnorm import InputError
from tidnorm.cli import app
from tidnorm.integrations.transformers import distilling as job
from tidnorm.layers import BatchNorm
from tidnorm.layers.recognise import find_norms


def run(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def distill(folder, *options, name="bert"):
    if not (folder / "teacher").exists():
        write_model(folder / "teacher", FAMILIES[name].make, framed=name != "gpt2")
        write_sentences(folder / "text.txt")
    paths = [folder / "teacher", "--text", folder / "text.txt", "--out", folder / "out"]
    return run("distill", *paths, "--steps", 10, *options)


def batch_norms(folder):
    return [module for module in tidnorm.load(folder).modules() if isinstance(module, BatchNorm)]


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_the_folder_holds_a_folded_model_that_predicts(tmp_path, name):
    result, out = distill(tmp_path, name=name), tmp_path / "out"
    assert result.exit_code == 0
    assert (out / "report.txt").read_text() in result.stdout
    report = json.loads((out / "report.json").read_text())
    assert report["fidelity"]["steps"] == 10 and report["fidelity"]["held_out"]["error"] < 0.5
    assert {*report["folding"]["removed"], *report["folding"]["left"]} == set(report["fidelity"]["norms"])
    assert not (out / job.CHECKPOINT).exists() and not batch_norms(out) and not find_norms(tidnorm.load(out))
    predicted = run("predict", out, input="w5 w6\n\nw7\n")
    assert predicted.exit_code == 0 and predicted.stdout.count("\n") == 3
    with pytest.raises(InputError, match="already holds"):
        distill(tmp_path)


@pytest.mark.slow
def test_export_takes_the_result(tmp_path):
    import onnx

    distill(tmp_path)
    assert run("export", tmp_path / "out", tmp_path / "out.onnx").exit_code == 0
    assert not [node for node in onnx.load(tmp_path / "out.onnx").graph.node if "Norm" in node.op_type]


def test_an_interrupted_command_goes_on_and_can_stay_unfolded(tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(job, "fold", interrupt)
    first = distill(tmp_path)
    assert first.exit_code == 130 and "go on from here" in first.stderr
    second = distill(tmp_path, "--no-fold")
    assert second.exit_code == 0 and "Distilling" not in second.stderr
    assert all(norm.frozen for norm in batch_norms(tmp_path / "out")) and batch_norms(tmp_path / "out")


def test_bad_options_write_nothing(tmp_path):
    with pytest.raises(InputError, match="options of folding"):
        distill(tmp_path, "--no-fold", "--untie")
    (tmp_path / "text.txt").write_text("w5 w6\n")
    with pytest.raises(InputError, match="at least two"):
        distill(tmp_path)
    (tmp_path / "text.txt").unlink()
    with pytest.raises(InputError, match="not a file"):
        distill(tmp_path)
    assert not (tmp_path / "out").exists()
