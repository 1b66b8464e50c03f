"""Each cause is planted and must be named, alone. Healthy models must have none."""

import pytest
import torch
from support.planted import (
    FEATURES,
    Encoder,
    TokenBatchNorm,
    convnet,
    images,
    jolt,
    own_mask,
    perceptron,
    sequences,
    settle,
    vectors,
)
from torch import nn

import tidnorm

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]


def trained_on(model, batches):
    return settle(model, batches), batches


def with_stale_layer():
    model = settle(convnet(), images(batches=24))
    jolt(model[6], 2.0)
    return model, images()


def with_shared_norm():
    norm = nn.BatchNorm1d(16)
    model = nn.Sequential(nn.Linear(FEATURES, 16), norm, nn.ReLU(), nn.Linear(16, 16), norm, nn.Linear(16, 4))
    return trained_on(model, [3 * batch for batch in vectors()])


def with_few_words():
    model = settle(Encoder(tokens=True), sequences(tokens=True))
    return model, [batch | {"x": (batch["x"] % 4 + 1) * batch["mask"]} for batch in sequences(tokens=True)]


SCENARIOS = {
    "healthy perceptron": ([], lambda: (settle(perceptron(), vectors()), vectors())),
    "healthy on one batch": ([], lambda: (settle(perceptron(), vectors()), vectors(batches=1))),
    "healthy convnet": ([], lambda: (settle(convnet(), images()), images())),
    "healthy encoder": ([], lambda: (settle(Encoder(), sequences()), sequences())),
    "healthy on tokens": ([], lambda: trained_on(Encoder(tokens=True, pre=True), sequences(tokens=True))),
    "healthy though sorted": ([], lambda: trained_on(Encoder(), sequences(ordered=True))),
    "healthy stock": ([], lambda: trained_on(Encoder(TokenBatchNorm), sequences(shortest=16, longest=16))),
    "padded vectors": (["padding"], lambda: trained_on(Encoder(TokenBatchNorm), sequences())),
    "padded tokens, no mask": (
        ["padding"],
        lambda: trained_on(Encoder(tokens=True), [batch["x"] for batch in sequences(tokens=True)]),
    ),
    "length": (["length"], lambda: trained_on(Encoder(), sequences(ordered=True, signal=lambda p, n: n / 6))),
    "position": (
        ["position"],
        lambda: trained_on(Encoder(), sequences(shortest=20, signal=lambda p, n: p / 4)),
    ),
    "position and sorting": (
        ["length", "position"],
        lambda: trained_on(Encoder(), sequences(ordered=True, signal=lambda p, n: p / 4)),
    ),
    "sorted by source": (
        ["order"],
        lambda: trained_on(perceptron(), [b + torch.randn(8) for b in vectors()]),
    ),
    "two vectors": (["small_batch"], lambda: trained_on(perceptron(), vectors(2, 32))),
    "eight vectors": (["small_batch"], lambda: trained_on(perceptron(), vectors(8, 32))),
    "one image": (["small_batch"], lambda: trained_on(convnet(), images(1, 32))),
    "two sequences": (["small_batch"], lambda: trained_on(Encoder(), sequences(2, 32, 4, 10))),
    "never updated": (["stale"], lambda: (perceptron(), vectors())),
    "hardly updated": (["stale"], lambda: (settle(convnet(), images(), passes=3), images())),
    "a layer changed": (["stale"], with_stale_layer),
    "rescaled images": (["shift"], lambda: (settle(convnet(), images()), [2 * x + 1 for x in images()])),
    "raw pixels": (["shift"], lambda: (settle(convnet(), images()), [60 * x + 120 for x in images()])),
    "shifted sequences": (
        ["shift"],
        lambda: (settle(Encoder(pre=True), sequences()), sequences(signal=lambda p, n: 0 * p + 2.0)),
    ),
    "few words": (["shift"], with_few_words),
    "shared": (["shared"], with_shared_norm),
    "causal": (["leak"], lambda: trained_on(Encoder(causal=True, tokens=True), sequences(16, tokens=True))),
    "causal on vectors": (["leak"], lambda: trained_on(Encoder(causal=True, pre=True), sequences())),
}

# These models' norms are handed no mask, and their padding follows no convention.
MASKS = {"healthy stock": own_mask, "padded vectors": own_mask, "padded tokens, no mask": lambda x: x != 0}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_names_the_planted_cause_and_no_other(scenario, seed):
    torch.manual_seed(seed)
    causes, build = SCENARIOS[scenario]
    diagnosis = tidnorm.diagnose(*build(), mask=MASKS.get(scenario))
    assert sorted(diagnosis.causes) == causes, diagnosis.findings
    assert diagnosis.advice[0].startswith("Nothing") == (not causes)


@pytest.mark.parametrize("seed", SEEDS)
def test_training_batches_tell_stale_statistics_from_other_data(seed):
    torch.manual_seed(seed)
    training, other = images(), [x.abs() ** 1.5 for x in images()]
    model = settle(convnet(), training)
    assert tidnorm.diagnose(model, other, train_batches=training).causes == ["shift"]
    jolt(model)
    assert "stale" in tidnorm.diagnose(model, images()).causes
    assert tidnorm.diagnose(model, images(), train_batches=training).causes == ["stale"]
    assert tidnorm.diagnose(model, other, train_batches=training).causes == ["stale", "shift"]


def test_the_advice_for_stale_statistics_works():
    torch.manual_seed(0)
    model, batches = with_stale_layer()
    before = tidnorm.diagnose(model, batches)
    assert "recalibrate" in before.advice[0]
    tidnorm.recalibrate(model, batches)
    after = tidnorm.diagnose(model, batches)
    assert after.causes == [] and after.gap < before.gap / 3


def test_the_gap_is_laid_to_the_layer_that_causes_it():
    torch.manual_seed(0)
    model = settle(perceptron(), vectors())
    model[4].running_mean += 2 * model[4].running_var.sqrt()
    shares = [layer.gap_share for layer in tidnorm.diagnose(model, vectors()).layers.values()]
    assert sum(shares) == pytest.approx(1) and shares[1] > 0.9


def test_tid_of_independent_samples_follows_the_floor():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(64))
    points = tidnorm.diagnose(model, list(torch.randn(12, 64, 64))).batch_sizes
    assert [point.samples for point in points] == [8, 16, 32, 64, 128, 256]
    for point in points:
        assert point.floor == pytest.approx(point.samples**-0.5)
        assert point.mean_tid == pytest.approx(point.floor, rel=0.15)


def test_a_per_token_model_and_a_frozen_one_have_no_leak():
    torch.manual_seed(0)
    batches = sequences(shortest=12, longest=12)
    per_token = nn.Sequential(nn.Linear(FEATURES, 16), TokenBatchNorm(16), nn.Linear(16, 4))
    assert tidnorm.diagnose(*trained_on(per_token, [batch["x"] for batch in batches])).causes == []
    causal = settle(Encoder(causal=True), batches)
    assert "tidnorm.freeze" in tidnorm.diagnose(causal, batches).advice[0]
    tidnorm.freeze(causal)
    assert tidnorm.diagnose(causal, batches).causes == []


def test_a_small_effect_is_named_when_it_costs_loss():
    torch.manual_seed(0)
    batches = vectors(4096)
    model = settle(nn.Sequential(nn.BatchNorm1d(FEATURES)), batches)
    model[0].running_mean += 0.06
    assert tidnorm.diagnose(model, batches).causes == []
    diagnosis = tidnorm.diagnose(model, batches, loss_fn=lambda y, x: (y - x).square().mean())
    assert "stale" in diagnosis.causes and "loss is clearly worse" in diagnosis.summary
