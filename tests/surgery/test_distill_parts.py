"""The pieces of `distill`'s method, each against what it is meant to achieve."""

import random

import pytest
import torch
from support.families import CAUSAL, DECODER, ENCODER, FAMILIES, hugging_face
from torch import nn
from torch.nn import functional as F

from tidnorm.layers.recognise import find_norms
from tidnorm.surgery.distill import sequences
from tidnorm.surgery.distill.objective import Objective
from tidnorm.surgery.distill.odd import OddInputs
from tidnorm.surgery.distill.optimizer import MatrixStep
from tidnorm.surgery.distill.pair import Pair
from tidnorm.surgery.distill.recipe import Recipe
from tidnorm.surgery.distill.refit import refit
from tidnorm.surgery.distill.regression import regress

WIDTH = 32


class FeedForward(nn.Module):
    """A Post-Norm block in which one neuron writes a massive value to a channel that the norm discards."""

    def __init__(self, threshold, massive):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norm = nn.RMSNorm(WIDTH)
        with torch.no_grad():
            self.down.weight *= 0.2
            self.up.weight[0], self.up.bias[0] = 2 * torch.eye(WIDTH)[1], -2 * threshold
            self.down.weight[0, 0], self.norm.weight[0] = massive, 0

    def forward(self, x):
        return self.norm(x + self.down(F.gelu(self.up(x))))


@torch.no_grad()
def error_after_refit(model, batches, **recipe):
    pair = Pair(model, find_norms(model), batches[0])
    refit(pair, batches[1:], Recipe(**recipe), lambda: None)
    ours, theirs = pair.result(model).eval()(batches[0]), model(batches[0])
    return float((ours - theirs).square().sum() / theirs.square().sum())


def test_gates_rebuild_a_norm_that_silences_tokens():
    torch.manual_seed(0)
    model, batches = FeedForward(threshold=0, massive=12), list(torch.randn(9, 1024, WIDTH))
    assert error_after_refit(model, batches) < 0.5 * error_after_refit(model, batches, gate_spread=1e9)


def test_the_refit_removes_a_massive_activation():
    torch.manual_seed(0)
    model, batches = FeedForward(threshold=5, massive=100), torch.randn(9, 1024, WIDTH)
    model.norm.weight.data[0] = 1
    batches[:, ::64] = 10 * torch.eye(WIDTH)[1]
    assert error_after_refit(model, list(batches)) < 0.1
    assert error_after_refit(model, list(batches), ridge=1e9) > 0.5


class Decoder(nn.Module):
    """A Pre-Norm block that gives the first token a massive activation."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        with torch.no_grad():
            self.up.weight[0], self.up.bias[0] = 10 * torch.eye(WIDTH)[1], -10
            self.down.weight[0, 0] = 10

    def forward(self, x):
        return self.last(x + self.down(F.gelu(self.up(self.first(x)))))


def test_first_tokens_stay_alike(monkeypatch):
    @torch.no_grad()
    def variance_of_first_tokens():
        pair = Pair(model, find_norms(model), batches[0])
        refit(pair, batches[1:], Recipe(), lambda: None)
        return pair.result(model).eval()(batches[0])[:, 0].var(0).median()

    torch.manual_seed(0)
    model, batches = Decoder(), torch.randn(9, 64, 16, WIDTH)
    batches -= batches.mean(-1, keepdim=True)
    batches[..., 1] = 0
    batches[:, :, 0, 1] = 5
    assert variance_of_first_tokens() < 0.03
    monkeypatch.setattr("tidnorm.surgery.distill.refit.find_sinks", lambda *_: None)
    assert variance_of_first_tokens() > 0.3


def test_the_refit_scales_words_that_it_never_saw():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(100, WIDTH), nn.LayerNorm(WIDTH))
    model[0].weight.data *= torch.rand(100, 1) * 5 + 0.5
    assert error_after_refit(model, [torch.arange(50, 100)[None], torch.arange(50)[None]]) < 1e-6


@pytest.mark.parametrize("seed", range(3))
def test_regression_recovers_a_planted_map(seed):
    torch.manual_seed(seed)
    features, x, update, offset = (
        torch.randn(2000, 600),
        torch.randn(2000, 8),
        torch.randn(8, 600),
        torch.randn(8),
    )
    fit = regress(features, x, 0.3 * (x + features @ update.T + offset), torch.rand(8), 1e-6)
    torch.testing.assert_close(
        (fit.scale, fit.update, fit.offset), (torch.tensor(0.3), update, offset), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_a_matrix_step_is_the_whitened_gradient(transposed):
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(0)
    layer, recipe = Conv1D(6, 10) if transposed else nn.Linear(10, 6), Recipe()
    state, before = MatrixStep(layer, recipe, torch.float32), layer.weight.detach().clone()
    x, dy = torch.randn(50, 10) * torch.arange(1, 11), torch.randn(50, 6) * torch.arange(1, 7)
    state.observing = True
    layer(x).backward(dy)
    with torch.no_grad():
        state.inputs.invert()
        state.step(0.1)

    def damped(rows, damping):
        moment = (rows.T @ rows).double()
        return (moment / moment.diagonal().mean() + damping * torch.eye(len(moment))).inverse()

    direction = (dy.T @ x).double() @ damped(x, recipe.damping)
    expected = (-0.1 * before.norm() * direction / direction.norm()).float()
    torch.testing.assert_close(layer.weight - before, expected.T if transposed else expected)


def test_the_sampled_kl_is_near_the_full_one():
    torch.manual_seed(0)
    model = hugging_face("llama", CAUSAL, **DECODER | {"vocab_size": 20_000})().eval()
    model.lm_head.weight.data *= 30
    pair = Pair(model, find_norms(model), FAMILIES["llama"].batch())
    theirs = torch.randn(64, 16) + 3
    ours = theirs + 0.1 * torch.randn_like(theirs)
    target, other = (model.lm_head(side).double().log_softmax(-1) for side in (theirs, ours))
    full = F.kl_div(other, target, reduction="batchmean", log_target=True)
    assert pair.has_vocabulary and pair.teach(FAMILIES["llama"].batch()).output is None
    assert float(Objective(pair, Recipe())._sampled_kl(ours, theirs, 0)) == pytest.approx(
        float(full.detach()), rel=0.1
    )


@pytest.mark.parametrize("seed", range(5))
def test_packing_keeps_every_sequence(seed):
    rng = random.Random(seed)
    rows = [{"input_ids": torch.full((rng.randint(1, 40),), i)} for i in range(200)]
    batches = [sequences.pad(group, 0) for group in sequences.group(rows, 128, rng)]
    again = [row["input_ids"].tolist() for batch in batches for row in sequences.unpack(batch)]
    assert sorted(again) == [row["input_ids"].tolist() for row in rows]
    assert max(batch["input_ids"].numel() for batch in batches) <= 128 + 20


def test_left_padding_and_unknown_arguments_are_not_repacked():
    ids = torch.ones(1, 3).long()
    assert sequences.unpack({"input_ids": ids, "attention_mask": torch.tensor([[0, 1, 1]])}) is None
    assert sequences.unpack({"input_ids": ids, "position_ids": ids}) is None


def test_odd_inputs_keep_the_frame_and_reach_the_full_length():
    model = hugging_face("roberta", **ENCODER)()
    odd = OddInputs(model, [torch.tensor([1, 7, 8, 2]), torch.tensor([1, 9, 2])])
    batches = [batch for some in odd.checks().values() for batch in some]
    rows = [row["input_ids"] for batch in batches for row in sequences.unpack(batch)]
    assert all(row[0] == 1 and row[-1] == 2 and (row == 2).sum() == 1 for row in rows)
    assert (min(map(len, rows)), max(map(len, rows))) == (3, 71)
    model(torch.full((1, 71), 7))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, 72), 7))
