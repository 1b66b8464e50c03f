"""Convert, train, fold, save and load, for every family."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import FAMILIES
from support.folding import assert_same_function, multiply_adds_in, norms_in

import tidnorm
from tidnorm import TidnormError, fold

STEPS = 5
OTHER_SHAPE = {"lengths": (11, 4), "seed": 9}
# What no weight can absorb: the norm before a tied head, an encoder's output, norms before rotary embeddings.
STAYING = {"roberta": 1, "gpt2": 1, "gemma": 1, "opt": 1, "t5": 2, "bart": 2, "qwen3": 4}
GENERATORS = ["gpt2", "llama", "gemma", "t5", "bart"]


@cache
def trained(name):
    family = FAMILIES[name]
    model = tidnorm.convert(family.build(), total_steps=STEPS)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(STEPS):
        batch = family.batch((9, 7, 6, 3), seed=step)
        output = family.real_output(model(**batch), batch)
        (output - torch.randn_like(output)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@cache
def folded(name, **options):
    return fold(trained(name), FAMILIES[name].batch(), **options)


def first_output(name, model):
    batch = FAMILIES[name].batch(**OTHER_SHAPE)
    with torch.no_grad():
        return FAMILIES[name].real_output(model(**batch), batch).contiguous()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", FAMILIES)
def test_folds_to_the_same_outputs_on_another_shape(name):
    assert len(multiply_adds_in(folded(name, max_scale=None))) == STAYING.get(name, 0)
    expected = first_output(name, trained(name))
    untouched = first_output(name, FAMILIES[name].build().eval())
    assert (untouched - expected).norm() > 0.1 * expected.norm()
    for model in (folded(name), folded(name, max_scale=None)):
        assert type(model) is type(trained(name))
        assert norms_in(model) == []
        assert (first_output(name, model) - expected).abs().max() < 1e-4 * expected.abs().max()


def test_a_new_process_loads_the_very_same_models(tmp_path):
    models = {f"{name}-converted": trained(name) for name in FAMILIES}
    models |= {f"{name}-folded": folded(name) for name in FAMILIES}
    models |= {f"{name}-untied": folded(name, untie=True) for name in ("roberta", "gpt2", "t5")}
    for key, model in models.items():
        tidnorm.save(model, tmp_path / key)
    command = [sys.executable, __file__, tmp_path, str(torch.get_num_threads())]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    outputs = load_file(tmp_path / "outputs.safetensors")
    for key, model in models.items():
        assert torch.equal(outputs[key], first_output(key.partition("-")[0], model)), key


def _load_and_run(folder, threads):
    torch.set_num_threads(threads)
    outputs = {}
    for path in folder.iterdir():
        name = path.name.partition("-")[0]
        fresh = FAMILIES[name].build(seed=1) if FAMILIES[name].inputs.startswith("ids") else None
        outputs[path.name] = first_output(name, tidnorm.load(path, fresh))
    save_file(outputs, folder / "outputs.safetensors")


@pytest.mark.parametrize("untie", [False, True])
@pytest.mark.parametrize("name", GENERATORS)
def test_cached_generation_gives_the_same_scores(name, untie):
    batch = FAMILIES[name].batch((6, 6))
    options = {key: batch[key] for key in ("input_ids", "attention_mask")} | {
        "min_new_tokens": 5,
        "max_new_tokens": 5,
    }
    options |= {"output_logits": True, "return_dict_in_generate": True, "num_beams": 1 + untie}
    expected = trained(name).generate(**options, use_cache=False)
    actual = folded(name, untie=untie, max_scale=None).generate(**options, use_cache=True)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


def test_hidden_states_are_true_or_refused():
    batch = FAMILIES["bert"].batch()
    model = fold(trained("bert"), batch, max_scale=None)
    with pytest.raises(TidnormError, match="true hidden state"):
        model(**batch, output_hidden_states=True)
    with pytest.raises(TidnormError, match="true hidden states"):
        model.bert(**batch)
    model.config.output_hidden_states = True
    with pytest.raises(TidnormError, match="true hidden state"):
        model(**batch)

    asking = batch | {"output_hidden_states": True}
    assert_same_function(fold(trained("bert"), asking), trained("bert"), **asking)
    assert_same_function(folded("gpt2").transformer, trained("gpt2").transformer, **asking)


def test_an_untied_head_survives_tie_weights():
    model = fold(trained("gpt2"), FAMILIES["gpt2"].batch(), untie=True)
    model.tie_weights()
    assert_same_function(model, trained("gpt2"), **FAMILIES["gpt2"].batch())


@pytest.mark.parametrize("name", ["bert", "llama", "t5"])
def test_the_stock_loader_refuses_a_folded_model(name, tmp_path):
    folded(name).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(folded(name)).from_pretrained(tmp_path)
    assert torch.equal(first_output(name, tidnorm.load(tmp_path)), first_output(name, folded(name)))


def test_a_cast_and_the_generation_settings_are_kept(tmp_path):
    model = fold(trained("llama"), FAMILIES["llama"].batch()).to(torch.bfloat16)
    model.generation_config.max_new_tokens = 3
    tidnorm.save(model, tmp_path)
    loaded = tidnorm.load(tmp_path)
    assert loaded.generation_config.max_new_tokens == 3
    assert torch.equal(first_output("llama", loaded), first_output("llama", model))


if __name__ == "__main__":
    _load_and_run(Path(sys.argv[1]), int(sys.argv[2]))
