"""`tidnorm export`, on what `compare` and `save` write."""

from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from support.families import FAMILIES
from support.folding import Encoder, as_if_trained
from support.toy_tasks import TASKS, random_model, toy_batch
from typer.testing import CliRunner

import tidnorm
from tidnorm import InputError
from tidnorm.cli import app
from tidnorm.experiments.examples import model_inputs
from tidnorm.experiments.trained import save_trained


def export(folder, *options):
    result = CliRunner().invoke(
        app, ["export", str(folder), f"{folder}.onnx", *options], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return " ".join(result.stdout.split())


def operators(folder):
    return Counter(node.op_type for node in onnx.load(f"{folder}.onnx").graph.node)


def assert_runs_like(folder, model, batch):
    session = onnxruntime.InferenceSession(f"{folder}.onnx")
    actual = session.run(None, {node.name: batch[node.name].numpy() for node in session.get_inputs()})[0]
    with torch.no_grad():
        expected = model(**batch)
    expected = expected if torch.is_tensor(expected) else expected.logits
    assert (torch.tensor(actual) - expected).abs().max() < 1e-4 * expected.abs().max()
    assert not [name for name in operators(folder) if "Norm" in name]


def slow_but_first(names):
    return [names[0], *(pytest.param(name, marks=pytest.mark.slow) for name in names[1:])]


@pytest.mark.parametrize("task_name", slow_but_first(TASKS))
def test_a_model_from_compare(tmp_path, task_name):
    model, task = random_model(task_name, norm="bn", layers=1, norm_scope="everywhere")
    save_trained(model.float(), task, tmp_path / "model")
    assert "0 of them normalization" in export(tmp_path / "model")
    batch = model_inputs(toy_batch(task_name))
    assert_runs_like(tmp_path / "model", model, batch)
    assert torch.equal(tidnorm.load(tmp_path / "model")(**batch), model(**batch))


@pytest.mark.parametrize(
    "name", slow_but_first([name for name in FAMILIES if "ids" not in FAMILIES[name].inputs])
)
def test_a_hugging_face_model(tmp_path, name):
    model = as_if_trained(tidnorm.convert(FAMILIES[name].build(), "bn"))
    tidnorm.save(model, tmp_path / "model")
    printed = export(tmp_path / "model", "--max-scale", "inf")
    assert name != "bert" or "Removed 5 of 5 norms" in printed
    batch = FAMILIES[name].batch((11, 4))
    batch.pop("decoder_attention_mask", None)
    if name in ("bert", "roberta"):
        batch["token_type_ids"] = batch["attention_mask"]
    assert_runs_like(tmp_path / "model", model, batch)


def test_what_cannot_be_exported_is_refused_before_any_work(tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        export(tmp_path / "missing")
    tidnorm.save(Encoder(), tmp_path / "mine")
    with pytest.raises(InputError, match=r"tidnorm\.export_onnx"):
        export(tmp_path / "mine")
    (tmp_path / "mine.onnx").touch()
    with pytest.raises(InputError, match="already exists"):
        export(tmp_path / "mine")
    model = tidnorm.convert(FAMILIES["bert"].build(), "bn")
    tidnorm.save(tidnorm.fold(model, FAMILIES["bert"].batch()), tmp_path / "folded")
    with pytest.raises(InputError, match="folded before it was saved"):
        export(tmp_path / "folded", "--untie")
