"""Awkward values: non-finite, empty, constant, far from zero, in low precision."""

import copy

import pytest
import torch
from support.oracle import KINDS, assert_same, error, expected_step, random_batch, random_layer, step
from torch import nn

import tidnorm

LIVE = ["bn", "rbn", "balanced", "unscheduled"]


def buffers(layer):
    return {name: value.clone() for name, value in layer.named_buffers()}


@pytest.mark.parametrize("kind", [*LIVE, "frozen"])
@pytest.mark.parametrize("junk", [float("nan"), float("inf"), -float("inf")])
def test_non_finite_padding_is_read_as_zero(kind, junk, device):
    x, mask, dy = random_batch((4, 9, 8), device=device)
    clean, dirty = (
        step(random_layer(kind, 8, device=device), x.masked_fill(~mask[..., None], fill), mask, dy)
        for fill in (0, junk)
    )
    assert_same(dirty, clean, tolerance=0)


@pytest.mark.parametrize("kind", LIVE)
@pytest.mark.parametrize("junk", [float("nan"), float("inf")])
def test_a_non_finite_real_value_skips_the_update_and_is_counted(kind, junk, device):
    layer = random_layer(kind, 8, device=device)
    x, mask, dy = random_batch((4, 9, 8), device=device)
    before, spoiled = buffers(layer), x.clone()
    spoiled[0, 1, 5] = junk
    assert not step(layer, spoiled, mask, dy)["y"].isfinite().all()  # A GradScaler has to see it.
    assert layer.skipped == 1
    del before["counters"]
    assert_same(buffers(layer), before, tolerance=0)
    expected = expected_step(layer, x, mask, dy)
    assert_same(step(layer, x, mask, dy), expected)


@pytest.mark.parametrize("kind", LIVE)
def test_a_batch_without_real_tokens_updates_nothing(kind, device):
    layer = random_layer(kind, 8, device=device)
    x, mask, dy = random_batch((4, 9, 8), device=device)
    before = buffers(layer)
    for rows in (4, 0):
        results = step(layer, x[:rows], torch.zeros_like(mask)[:rows], dy[:rows])
        assert all(value.isfinite().all() for value in results.values())
        assert_same(buffers(layer), before, tolerance=0)


@pytest.mark.parametrize("kind", LIVE)
def test_one_token_and_a_constant_channel_stay_finite(kind, device):
    layer = KINDS[kind](8).to(device)
    x, mask, dy = random_batch((4, 9, 8), device=device)
    x[..., 3] = 7.0
    single = torch.zeros_like(mask)
    single[1, 1] = True
    for tokens, tracked in ((single, 0), (mask, 1), (mask, 2), (single, 2)):
        assert all(value.isfinite().all() for value in step(layer, x, tokens, dy).values())
        assert layer.num_batches_tracked == tracked
    assert layer.running_var[3] == 0


def test_one_token_is_normalised_as_in_eval_mode(device):
    """Its own variance is 0, which would multiply the padding by 316 in every layer."""
    layer = random_layer("balanced", 8, device=device)
    x = random_batch((1, 9, 8), device=device)[0]
    assert error(layer(x, torch.arange(9, device=device)[None] == 0), layer.eval()(x)) < 1e-6


def test_a_large_mean_costs_no_more_accuracy_than_in_stock_bn(device):
    x, _, dy = random_batch((3000, 8), device=device)
    x += 1e4
    layer = tidnorm.MaskedBatchNorm(8).to(device)
    expected = expected_step(layer, x, None, dy)
    results = step(layer, x, None, dy)
    assert error(results["y"], expected["y"]) <= 1.5 * error(nn.BatchNorm1d(8).to(device)(x), expected["y"])
    assert error(results["var"], expected["var"]) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_statistics_stay_in_float32(dtype):
    layer = tidnorm.MaskedBatchNorm(4)
    layer.running_mean.fill_(1.2345678)
    layer.num_batches_tracked.fill_(1)
    layer.to(dtype)
    assert layer.weight.dtype == dtype
    assert torch.equal(layer.running_mean, torch.full((4,), 1.2345678))
    x = (torch.tensor([[-290.0], [310.0]]).expand(2, 4)).to(dtype)  # The squares overflow float16.
    for _ in range(150):
        step(layer, x, None, torch.ones_like(x))
    assert error(layer.running_mean, x.double().mean(0)) < 1e-3
    assert error(layer.running_var, x.double().var(0, correction=0)) < 1e-3
    assert layer.eval()(x).dtype == dtype


def test_statistics_start_from_the_first_batch(device):
    layer = tidnorm.MaskedBatchNorm(8, eps=1e-12).to(device)
    x, mask, dy = random_batch((4, 9, 8), device=device)
    results = step(layer, x * 1e-4, mask, dy)
    assert error(layer.eval()(x * 1e-4), results["y"]) < 1e-5


def test_loaded_statistics_are_kept_even_without_a_count(device):
    stock = nn.BatchNorm1d(8)
    stock.running_mean.fill_(3.0)
    layer = tidnorm.MaskedBatchNorm(8).to(device)
    layer.load_state_dict(stock.state_dict())
    x, mask, dy = random_batch((4, 9, 8), device=device)
    assert error(step(layer, x, mask, dy)["mean"], 0.95 * 3 + 0.05 * x[mask].mean(0)) < 1e-6


def test_loading_only_the_statistics_keeps_the_phase():
    layer = random_layer("frozen", 8)
    layer.load_state_dict({"running_mean": torch.ones(8), "running_var": torch.ones(8)}, strict=False)
    assert (layer.frozen, layer.passes, layer.num_batches_tracked) == (True, 2, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_loss_scaling_scales_every_gradient_exactly(kind, device):
    layer = random_layer(kind, 24, device=device)
    batch = random_batch((6, 20, 24), device=device)
    plain, scaled = step(copy.deepcopy(layer), *batch), step(layer, *batch, scale=65536.0)
    for name in ("dx", "dweight", "dbias"):
        assert torch.equal(scaled[name], plain[name] * 65536)


def test_channels_first_agrees_with_stock_bn(device):
    layer, stock = tidnorm.MaskedBatchNorm(5, channels_first=True).to(device), nn.BatchNorm1d(5).to(device)
    x = random_batch((3, 5, 5), device=device)[0]
    y = layer(x)
    assert y.is_contiguous()
    assert error(y, stock(x)) < 1e-6


def test_eval_mode_is_the_affine_map_and_ignores_the_mask():
    layer = random_layer("balanced", 8, weight_offset=1.0).eval()
    x, mask, _ = random_batch((4, 9, 8))
    scale, shift = layer.scale_shift()
    assert error(layer(x, mask), x.double() * scale + shift) < 1e-6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(2, 3, 5),), "has 4 channels"),
        ((torch.zeros(2, 3, 4, dtype=torch.int64),), "floating-point"),
        ((torch.zeros(2, 3, 4), torch.ones(2, 3)), "boolean mask"),
        ((torch.zeros(2, 3, 4), torch.ones(3, 2, dtype=torch.bool)), r"the mask is \(3, 2\)"),
        ((torch.zeros(2, 3, 4, device="meta"),), "on meta"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(tidnorm.InputError, match=message):
        tidnorm.MaskedBatchNorm(4)(*arguments)


@pytest.mark.parametrize("option", [{"total_steps": 0}, {"strength": -1}, {"momentum": None}, {"eps": 0}])
def test_bad_options_are_named(option):
    with pytest.raises(tidnorm.InputError, match=next(iter(option))):
        tidnorm.BalancedBatchNorm(4, **{"total_steps": 10} | option)
