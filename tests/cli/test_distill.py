"""`tidnorm distill`, and the commands that take its result."""

import json
import re
from contextlib import nullcontext

import pytest
import torch
from support.families import ENCODER, FAMILIES, hugging_face
from support.pretrained import write_model, write_sentences
from typer.testing import CliRunner

import tidnorm
from tidnorm import InputError, TidnormError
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
    return run("distill", *paths, "--steps", 10, "--tolerance", 0.9, *options)


def batch_norms(folder):
    return [module for module in tidnorm.load(folder).modules() if isinstance(module, BatchNorm)]


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_the_folder_holds_a_folded_model_that_predicts(tmp_path, name):
    result, out = distill(tmp_path, name=name), tmp_path / "out"
    assert result.exit_code == 0 and re.search(r"Distilling: 0%, about \d+ s left", result.stderr)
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


def test_a_refused_student_is_kept_and_can_be_trained_on_or_accepted(tmp_path):
    with pytest.raises(TidnormError, match=r"(?s)not returned.*share of the harm.*keeps the work"):
        distill(tmp_path, "--tolerance", 1e-9, "--keep", 1, name="t5")
    assert distill(tmp_path, "--steps", 12, "--keep", 1).exit_code == 0
    report = json.loads((tmp_path / "out/report.json").read_text())["fidelity"]
    assert report["steps"] == 12 and list(find_norms(tidnorm.load(tmp_path / "out"))) == report["kept"]


def test_inputs_of_another_kind_than_the_models_are_refused(tmp_path):
    write_model(tmp_path / "qa", hugging_face("bert", "AutoModelForQuestionAnswering", **ENCODER))
    text, common = (
        write_sentences(tmp_path / "text.txt"),
        ["distill", tmp_path / "qa", "--out", tmp_path / "out"],
    )
    for options, message in [
        (["--text", text], "holds no pair"),
        (["--images", tmp_path], "takes text"),
        ([], "one of --text"),
        (["--text", text, "--audio", tmp_path], "one of --text"),
    ]:
        with pytest.raises(InputError, match=message):
            run(*common, *options)


@pytest.mark.parametrize("pooling", ["max", "lasttoken", "mean"])
def test_a_sentence_encoder_keeps_its_modules_prompt_and_length(pooling, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    write_model(tmp_path / "bert", hugging_face("bert", **ENCODER))
    parts = [
        modules.Transformer(str(tmp_path / "bert"), max_seq_length=12),
        modules.Pooling(16, pooling, include_prompt=pooling != "mean"),
        modules.Dense(16, 5),
    ]
    teacher = SentenceTransformer(
        modules=parts, prompts={"q": "w9 w8 "}, default_prompt_name="q", device="cpu"
    )
    teacher.save(str(tmp_path / "teacher"), create_model_card=False)
    write_sentences(tmp_path / "text.txt")
    assert distill(tmp_path).exit_code == 0
    teacher[0].model = tidnorm.load(tmp_path / "out")
    lines = ["w5 w6", "w7 w11 " * 20]
    printed = run("predict", tmp_path / "out", input="\n".join(lines)).stdout.splitlines()
    ours = torch.tensor([list(map(float, line.split())) for line in printed])
    torch.testing.assert_close(ours, teacher.encode(lines, convert_to_tensor=True), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("failures", [2, 3])
def test_an_example_on_which_folding_fails_is_not_the_end(failures, tmp_path, monkeypatch):
    def fold(*args):
        tried.append(args[1]["input_ids"].tolist())
        if len(tried) <= failures:
            raise TidnormError("It differs.")
        return tidnorm.fold(*args)

    tried = []
    monkeypatch.setattr(job, "fold", fold)
    with pytest.raises(TidnormError, match="--no-fold") if failures == 3 else nullcontext():
        distill(tmp_path)
    assert tried[0] != tried[1] != tried[2] and (tmp_path / "out" / job.CHECKPOINT).exists() == (
        failures == 3
    )
