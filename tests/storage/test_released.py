"""Files that the released main saved. Never write them anew: they stand for the files that users hold."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tidnorm
from tidnorm.layers import BatchNorm

SAVED = Path(__file__).parent / "saved/3091740"
EXPECTED = load_file(SAVED / "expected.safetensors")
BATCHES = [
    {"input_ids": ids.long(), "attention_mask": real.long()}
    for ids, real in zip(EXPECTED["input_ids"], EXPECTED["attention_mask"], strict=True)
]


def assert_gives(model, name):
    torch.testing.assert_close(model(**BATCHES[1]).logits, EXPECTED[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["converted", "unfinished", "distilled", "folded-pre", "folded-post"])
def test_a_folder_opens_with_the_same_outputs_and_saves_again(name, tmp_path):
    assert_gives(tidnorm.load(SAVED / name), name)
    tidnorm.save(tidnorm.load(SAVED / name), tmp_path)
    assert_gives(tidnorm.load(tmp_path), name)


def test_an_unfinished_model_freezes_on_time():
    model, phases = tidnorm.load(SAVED / "unfinished").train(), []
    for batch in BATCHES[4:10]:
        model(**batch).logits.sum().backward()
        phases.append({layer.frozen for layer in model.modules() if isinstance(layer, BatchNorm)})
    assert phases == [{False}] * 3 + [{True}] * 3


def test_a_folded_model_still_guards_its_hidden_states():
    with pytest.raises(tidnorm.TidnormError, match="rescaled"):
        tidnorm.load(SAVED / "folded-post")(**BATCHES[0], output_hidden_states=True)


def test_an_interrupted_distillation_ends_as_one_left_alone(tmp_path):
    checkpoint = shutil.copy(SAVED / "distill-checkpoint.safetensors", tmp_path)
    teacher = tidnorm.load(SAVED / "teacher")
    student = tidnorm.distill(teacher, BATCHES, clamp=False, checkpoint=checkpoint)
    torch.testing.assert_close(student(**BATCHES[1]).logits, EXPECTED["distilled"], rtol=0, atol=1e-3)
