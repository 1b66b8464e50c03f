"""`save` and `load`: exact, atomic, and safe on files from anywhere."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.folding import WIDTH, Encoder, as_if_trained, bn, tokens
from torch import nn

import tidnorm
from tidnorm import InputError, TidnormError
from tidnorm.storage import folder as storage
from tidnorm.storage import read_metadata

KEPT = Path(__file__).parent / "saved"


def small():
    return nn.Sequential(nn.Embedding(20, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 20, bias=False))


@pytest.fixture
def saved(tmp_path):
    tidnorm.save(tidnorm.convert(small(), "bn"), tmp_path / "model")
    return tmp_path / "model"


def edit_recipe(folder, change):
    recipe = json.loads((folder / "tidnorm.json").read_text())
    change(recipe)
    (folder / "tidnorm.json").write_text(json.dumps(recipe))


def test_training_goes_on_exactly_after_a_reload(tmp_path):
    def train(model, steps):
        for step in steps:
            model.train()(tokens(seed=step)).square().mean().backward()

    model = tidnorm.convert(small(), total_steps=10, strength=0.25)
    train(model, range(5))
    tidnorm.save(model, tmp_path)
    loaded = tidnorm.load(tmp_path, small())
    assert not loaded.training
    assert loaded[1].options() == model[1].options()
    for twin in (model, loaded):
        train(twin, range(5, 10))
    assert loaded[1].frozen
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_folded_model_keeps_its_biases_report_and_guard(tmp_path, dtype):
    folded = tidnorm.fold(as_if_trained(Encoder(bias=False)), tokens(), max_scale=2).to(dtype)
    tidnorm.save(folded, tmp_path)
    loaded = tidnorm.load(tmp_path, Encoder(bias=False))
    with torch.no_grad():
        assert torch.equal(loaded(tokens()), folded(tokens()))
    assert tidnorm.fold_report(loaded) == tidnorm.fold_report(folded)
    with pytest.raises(TidnormError, match="is folded"):
        loaded.get_submodule(tidnorm.fold_report(loaded).removed[0])(torch.ones(WIDTH))


def test_a_folded_part_of_a_larger_model(tmp_path):
    model = nn.Sequential(tidnorm.fold(as_if_trained(Encoder()), tokens()), bn(3))
    tidnorm.save(as_if_trained(model), tmp_path)
    loaded = tidnorm.load(tmp_path, nn.Sequential(Encoder(), bn(3)))
    assert torch.equal(loaded(tokens()), model(tokens()))


@pytest.mark.parametrize("untie", [True, False])
def test_ties_are_as_saved(tmp_path, untie):
    def tied():
        model = small()
        model[2].weight = model[0].weight
        return model

    folded = tidnorm.fold(as_if_trained(tidnorm.convert(tied(), "bn")), tokens(), untie=untie)
    tidnorm.save(folded, tmp_path)
    loaded = tidnorm.load(tmp_path, tied())
    assert (loaded[2].weight is loaded[0].weight) != untie
    assert ("2.weight" in load_file(tmp_path / "model.safetensors")) == untie
    assert torch.equal(loaded(tokens()), folded(tokens()))


SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1}


@pytest.mark.filterwarnings("ignore:tidnorm left")
def test_a_config_that_holds_an_infinity(tmp_path):
    config = transformers.Mamba2Config(
        **SIZES, num_heads=4, head_dim=8, n_groups=1, state_size=4, chunk_size=4
    )
    model = as_if_trained(tidnorm.convert(transformers.Mamba2ForCausalLM(config), "bn"))
    tidnorm.save(model, tmp_path)
    loaded = tidnorm.load(tmp_path)
    assert loaded.config.time_step_limit[1] == float("inf")
    assert torch.equal(loaded(tokens()).logits, model(tokens()).logits)


@pytest.mark.parametrize("pooler", [True, False])
def test_a_switch_that_the_config_does_not_record(tmp_path, pooler):
    config = transformers.BertConfig(**SIZES, num_attention_heads=2, intermediate_size=16)
    model = as_if_trained(tidnorm.convert(transformers.BertModel(config, add_pooling_layer=pooler), "bn"))
    folded = tidnorm.fold(model, tokens())
    tidnorm.save(folded, tmp_path)
    loaded = tidnorm.load(tmp_path)
    assert (loaded.pooler is not None) == pooler
    assert torch.equal(loaded(tokens())[0], folded(tokens())[0])


def test_metadata_and_files_go_beside_what_the_folder_holds(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    tidnorm.save(small(), tmp_path, metadata={"labels": ["é"]}, files={"words.txt": "a b"})
    assert read_metadata(tmp_path) == {"labels": ["é"]}
    assert {path.name: path.read_text() for path in tmp_path.glob("*.txt")} == {
        "notes.txt": "mine",
        "words.txt": "a b",
    }


def test_nothing_is_overwritten(saved):
    before = {path: path.read_bytes() for path in saved.iterdir()}
    with pytest.raises(InputError, match=r"already holds model\.safetensors"):
        tidnorm.save(small(), saved)
    with pytest.raises(InputError, match="is a file"):
        tidnorm.save(small(), saved / "tidnorm.json")
    assert {path: path.read_bytes() for path in saved.iterdir()} == before


@pytest.mark.parametrize("name", ["new", "."])
@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch, name, fault):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise fault

    monkeypatch.setattr(storage, "save_file", fail)
    with pytest.raises(TidnormError if isinstance(fault, OSError) else KeyboardInterrupt):
        tidnorm.save(small(), tmp_path / name)
    assert list(tmp_path.iterdir()) == []


KILLED_SAVE = """
import os, sys, torch, tidnorm
sys.addaudithook(lambda event, args: event == "os.rename" and args[1].endswith(".json") and os._exit(9))
tidnorm.save(torch.nn.Linear(2, 2), sys.argv[1])
"""


def test_a_save_killed_between_the_last_renames_can_be_repeated(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE, tmp_path], check=False).returncode == 9
    assert (tmp_path / "model.safetensors").exists()
    assert not (tmp_path / "tidnorm.json").exists()
    model = nn.Linear(2, 2)
    tidnorm.save(model, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "tidnorm.json"]
    assert torch.equal(tidnorm.load(tmp_path, nn.Linear(2, 2)).weight, model.weight)


@pytest.mark.parametrize("name", ["model.safetensors", "tidnorm.json"])
@pytest.mark.parametrize("kept", [0, 0.05, 0.99])
def test_a_truncated_file_is_named(saved, name, kept):
    content = (saved / name).read_bytes()
    (saved / name).write_bytes(content[: int(kept * len(content))])
    with pytest.raises(InputError, match=f"{name} is cut short"):
        tidnorm.load(saved, small())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda recipe: recipe.update(version=2), "Upgrade tidnorm"),
        (lambda recipe: recipe.pop("version"), "damaged.*version"),
        (lambda recipe: recipe.pop("tensors"), "damaged.*tensors"),
    ],
)
def test_a_newer_or_damaged_recipe(saved, change, message):
    edit_recipe(saved, change)
    with pytest.raises(InputError, match=message):
        tidnorm.load(saved, small())


def test_the_wrong_folder_or_model_is_named(saved):
    with pytest.raises(InputError, match=r"has no tidnorm\.json"):
        tidnorm.load(saved.parent)
    with pytest.raises(InputError, match=r"model=Sequential\(\.\.\.\)"):
        tidnorm.load(saved)
    with pytest.raises(InputError, match=r"only this one has 3\.bias"):
        tidnorm.load(saved, small().append(nn.Linear(20, 2)))
    other = small()
    other[0] = nn.Embedding(21, WIDTH)
    with pytest.raises(InputError, match=r"0\.weight is \(21, 8\), but was saved as \(20, 8\)"):
        tidnorm.load(saved, other)


@pytest.mark.parametrize("name", ["pipeline", "Trainer", "collections.Counter"])
def test_a_recipe_can_name_only_a_model_class(tmp_path, name):
    folder = shutil.copytree(KEPT / "v1-folded", tmp_path / "model")
    edit_recipe(folder, lambda recipe: recipe["architecture"].update({"class": name}))
    with pytest.raises(InputError, match="no model class"):
        tidnorm.load(folder)


def test_a_recipe_cannot_ask_for_outside_code(tmp_path):
    def ask(recipe):
        recipe["architecture"]["attention"] = "not-built-in"
        recipe["architecture"]["config"] |= {
            "auto_map": {"AutoModel": "x.Y"},
            "attn_implementation": "not-built-in",
        }

    folder = shutil.copytree(KEPT / "v1-folded", tmp_path / "model")
    edit_recipe(folder, ask)
    config = tidnorm.load(folder).config
    assert config._attn_implementation == "sdpa"
    assert not hasattr(config, "auto_map")


@pytest.mark.parametrize("name", ["v1-converted", "v1-folded"])
def test_models_saved_by_the_first_release_open(name):
    """Never regenerate these folders: they stand for the files that users hold."""
    case = read_metadata(KEPT / name)
    logits = tidnorm.load(KEPT / name)(torch.tensor(case["input_ids"])).logits
    torch.testing.assert_close(logits, torch.tensor(case["logits"]), rtol=1e-4, atol=1e-5)
