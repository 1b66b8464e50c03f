"""What convert swaps, keeps and refuses."""

import copy
import gc
import json

import pytest
import torch
from support.conversion import layers_of, train
from support.families import FAMILIES, WIDTH, HandWritten, OwnNorm, padded_ids
from torch import nn

import tidnorm
from tidnorm import InputError, MaskError
from tidnorm._core.recipes import recipe_text
from tidnorm.convert.install import Origin, replay, short_name
from tidnorm.layers import NORM_NAMES, NORMS
from tidnorm.layers.recognise import find_norms, recognise
from tidnorm.masks import routers


@pytest.mark.parametrize("name", ["bert", "gemma", "t5", "own_norm", "torch_post"])
def test_the_model_keeps_its_class_names_and_parameters(name):
    model = FAMILIES[name].build()
    kind, before, norms = type(model), list(model.named_parameters()), find_norms(model)
    assert tidnorm.convert(model, total_steps=10) is model and type(model) is kind
    assert [(key, id(value)) for key, value in model.named_parameters()] == [
        (key, id(value)) for key, value in before
    ]
    assert layers_of(model).keys() == norms.keys()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bert", (1e-12, True, "weight", "bias", 0.0)),
        ("t5", (1e-6, False, "weight", None, 0.0)),
        ("llama", (1e-6, False, "weight", None, 0.0)),
        ("gemma", (1e-6, False, "weight", None, 1.0)),
    ],
)
def test_norms_are_recognised_by_behaviour(name, expected):
    model = FAMILIES[name].build()
    found = find_norms(model)
    assert found.keys() == {key for key, module in model.named_modules() if "Norm" in type(module).__name__}
    for norm in found.values():
        assert (norm.eps, norm.centred, norm.weight_name, norm.bias_name, norm.weight_offset) == expected


class ChannelsFirst(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Activated(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize("width", [3, 8])
def test_other_modules_are_not_taken_for_norms(width):
    others = [nn.PReLU(width), nn.GroupNorm(1, width), nn.LayerNorm((2, width)), nn.Softmax(width)]
    others += [ChannelsFirst(width), Activated(width), nn.InstanceNorm1d(width), nn.BatchNorm1d(width)]
    assert [recognise(module) for module in others] == [None] * len(others)


def test_recognising_draws_and_changes_nothing():
    norm, state = OwnNorm(8), torch.get_rng_state()
    assert (recognise(norm).weight_name, recognise(norm).bias_name) == ("gamma", "beta")
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(norm.gamma, torch.ones(8))


def test_gemmas_weight_stays_an_offset_from_one_and_gains_no_bias():
    layer = tidnorm.convert(FAMILIES["gemma"].build(), "bn").model.norm
    x = torch.randn(40, WIDTH)
    with torch.no_grad():
        layer.weight.uniform_(-0.5, 0.5)
    expected = nn.functional.batch_norm(x, None, None, 1 + layer.weight, training=True)
    torch.testing.assert_close(layer(x, torch.ones(40, dtype=torch.bool)), expected, rtol=1e-4, atol=1e-5)
    assert layer.bias is None


def test_parameters_of_other_names_are_followed_when_exchanged():
    model = tidnorm.convert(HandWritten(OwnNorm), "bn").eval()
    state = model.state_dict() | {"norm.gamma": torch.full((WIDTH,), 3.0)}
    model.load_state_dict(state, assign=True)
    torch.testing.assert_close(model.norm.scale_shift()[0], torch.full((WIDTH,), 3.0), rtol=1e-4, atol=0)


@pytest.mark.parametrize("norm", NORM_NAMES)
def test_every_short_name_trains_and_replays(norm):
    family = FAMILIES["torch_pre"]
    model = tidnorm.convert(family.build(), norm, **({"total_steps": None} if norm == "balanced" else {}))
    assert {short_name(model.get_submodule(name)) for name in Origin.all_in(model)} == {norm}
    batch = family.batch()
    with torch.no_grad():
        torch.testing.assert_close(
            family.real_output(model(**family.batch(length=9, filler=7)), family.batch(length=9)),
            family.real_output(model(**batch), batch),
        )
    model(**batch).sum().backward()
    fresh = family.build(seed=1)
    replay(fresh, json.loads(recipe_text(model, {}))["norms"])
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh.eval()(**batch), model.eval()(**batch))
    assert norm in ("ln", "rms") or isinstance(fresh.encoder.norm, NORMS[norm])


@pytest.mark.parametrize("include", ["blocks.1.*", lambda name: name.startswith("blocks.1.")])
def test_include_narrows_the_swap(include):
    model = tidnorm.convert(HandWritten(), "bn", include=include)
    assert list(layers_of(model)) == ["blocks.1.norm1", "blocks.1.norm2"]
    tidnorm.convert(model, "brn")
    train(model, FAMILIES["hand_written"], steps=1)
    assert [layer.passes for layer in layers_of(model).values()] == [1] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"norm": "bn", "include": "decoder.*"},
            "matches none of the model's norms, which are named blocks.0.norm1",
        ),
        ({"norm": "batch"}, "There is no norm 'batch'"),
        ({}, "needs total_steps"),
        ({"total_steps": 0}, "total_steps must be"),
        ({"norm": "bn", "colour": 1}, "colour"),
        ({"norm": "bn", "include": 3}, "include must be"),
        ({"norm": "bn", "mask": torch.ones(2)}, "mask must be a function"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = HandWritten()
    with pytest.raises(InputError, match=message):
        tidnorm.convert(model, **arguments)
    assert len(find_norms(model)) == 5 and not model._forward_pre_hooks


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2, 2), "has no module that acts as a LayerNorm"),
        (lambda: nn.LayerNorm(4), "is itself a norm"),
        (lambda: tidnorm.convert(HandWritten(), "bn"), "already converted"),
        (lambda: "bert", "torch.nn.Module, not str"),
    ],
)
def test_models_with_nothing_to_swap(build, message):
    with pytest.raises(InputError, match=message):
        tidnorm.convert(build(), "bn")


def test_trained_norms_are_refused_unless_allowed():
    model = train(HandWritten(), FAMILIES["hand_written"], steps=1)
    with pytest.raises(InputError, match=r"blocks.0.norm1 has been trained.*tidnorm.distill"):
        tidnorm.convert(model, "bn")
    assert not layers_of(model)
    assert len(layers_of(tidnorm.convert(model, "bn", allow_trained=True))) == 5


@pytest.mark.parametrize("shape", [(6, 4), (6, 4, 5)])
def test_stock_batch_norm_keeps_its_weights_and_statistics(shape):
    stock = nn.Sequential(nn.BatchNorm1d(4, eps=1e-3, momentum=0.2))
    nn.init.normal_(stock[0].weight)
    stock(torch.randn(shape) * 3 + 1)
    model, x = tidnorm.convert(copy.deepcopy(stock), "bn"), torch.randn(shape)
    torch.testing.assert_close(model.eval()(x), stock.eval()(x))
    y = model.train()(x)
    y.sum().backward()
    torch.testing.assert_close(y, stock.train()(x))
    torch.testing.assert_close(model[0].running_mean, stock[0].running_mean)


def test_a_model_in_bfloat16_or_on_the_meta_device():
    half = train(tidnorm.convert(HandWritten().bfloat16(), "bn"), FAMILIES["hand_written"], steps=1)
    assert (half.norm.weight.dtype, half.norm.running_mean.dtype) == (torch.bfloat16, torch.float32)
    with torch.device("meta"):
        assert tidnorm.convert(HandWritten(), "bn").norm.running_mean.is_meta


@pytest.mark.parametrize("padded", [True, False])
def test_torchs_fused_encoder_path_stays_off_without_hooks(padded):
    family = FAMILIES["torch_post"]
    model = train(tidnorm.convert(family.build(), "bn"), family).eval()
    routers(model)[0].remove(model)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    batch = family.batch((7, 5, 3) if padded else (5, 5))
    expected = model(**batch)  # With gradients on, torch takes the plain path.
    with torch.no_grad():
        torch.testing.assert_close(copy.deepcopy(model)(**batch), expected)


def test_describe_shows_each_swap_and_its_mask():
    family = FAMILIES["t5"]
    model = tidnorm.convert(family.build(), "bn", include=lambda name: name != "decoder.final_layer_norm")
    assert "not run yet" in tidnorm.describe(model).layers["encoder.final_layer_norm"].mask
    described = tidnorm.describe(train(model, family, steps=1))
    assert described.layers["decoder.block.0.layer.0.layer_norm"].mask == "attention_mask of decoder"
    rows = [" ".join(line.split()) for line in str(described).splitlines()]
    assert "encoder.final_layer_norm T5LayerNorm bn attention_mask of encoder" in rows
    assert "decoder.final_layer_norm T5LayerNorm unchanged" in rows


def test_a_norm_that_cannot_be_swapped_is_reported():
    with pytest.warns(UserWarning, match="left 1 norm"):
        model = tidnorm.convert(nn.Sequential(nn.LayerNorm(4), ChannelsFirst(4)), "bn")
    assert tidnorm.describe(model).left == {"1": "ChannelsFirst"}


def test_saving_a_model_that_is_already_freed_says_so(tmp_path):
    save_pretrained = tidnorm.convert(FAMILIES["bert"].build(), "bn").save_pretrained
    gc.collect()
    with pytest.raises(tidnorm.TidnormError, match="Assign it to a variable"):
        save_pretrained(tmp_path)


def test_a_mask_function_has_to_be_given_again_after_loading(tmp_path):
    tidnorm.save(tidnorm.convert(HandWritten(), "bn", mask=lambda ids, mask: mask), tmp_path / "model")
    model = tidnorm.load(tmp_path / "model", HandWritten())
    model(*padded_ids((7, 5, 3)))
    with pytest.raises(MaskError, match="set_mask"):
        model.train()(*padded_ids((7, 5, 3)))
    tidnorm.set_mask(model, lambda ids, mask: mask)
    model(*padded_ids((7, 5, 3)))
    assert model.norm.last_moments.count == 15


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "vit"])
def test_the_stock_from_pretrained_fails_loudly_and_load_is_exact(name, tmp_path):
    family = FAMILIES[name]
    model = copy.deepcopy(train(tidnorm.convert(family.build(), total_steps=10), family)).eval()
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    batch = family.batch()
    assert torch.equal(tidnorm.load(tmp_path)(**batch)[0], model(**batch)[0])


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("VisionTransformer", {"patch_size": 8, "depth": 2, "num_heads": 2, "qk_norm": True}),
        ("SwinTransformer", {"depths": (2, 2), "num_heads": (2, 2), "window_size": 4}),
        ("MlpMixer", {"patch_size": 8, "num_blocks": 2}),
    ],
)
@pytest.mark.parametrize("count", [1, 3, 4])
def test_timm_models(kind, sizes, count):
    models = pytest.importorskip("timm.models")
    model = tidnorm.convert(getattr(models, kind)(img_size=32, embed_dim=12, **sizes), total_steps=10)
    images = torch.randn(count, 3, 32, 32)
    model(images).square().mean().backward()
    model.forward_features(images).square().mean().backward()
    assert not find_norms(model)
    assert {layer.passes for layer in layers_of(model).values()} == {2}
