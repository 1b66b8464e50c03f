"""Folders that are not a whole model."""

import json

import pytest
from support.families import FAMILIES
from support.pretrained import write_model

from tidnorm import InputError
from tidnorm.integrations.transformers.loading import load_pretrained


def cut_weights(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:100])


def drop_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


def claim_another_head(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_weights, "Cannot load"),
        (lambda folder: (folder / "config.json").unlink(), "Cannot load"),
        (drop_tokenizer, "no tokenizer"),
        (claim_another_head, "would be random"),
        (lambda folder: FAMILIES["vit"].make().save_pretrained(folder), "Cannot load.*image processor"),
    ],
)
def test_a_damaged_folder(tmp_path, damage, message):
    damage(write_model(tmp_path, FAMILIES["bert"].make))
    with pytest.raises(InputError, match=message):
        load_pretrained(tmp_path)


def test_a_missing_folder(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load_pretrained(tmp_path / "nothing")
