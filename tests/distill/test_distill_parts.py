"""The pieces of `distill`'s method, each against what it is meant to achieve."""

import random

import pytest
import torch
from support.families import CAUSAL, DECODER, ENCODER, FAMILIES, hugging_face
from torch import nn
from torch.nn import functional as F

from tidnorm._core.huggingface import tokens as sequences
from tidnorm._core.isolation import isolated
from tidnorm._core.tensors import real_rows
from tidnorm.distill.blocks import find_block
from tidnorm.distill.calibration import Calibration
from tidnorm.distill.linear import is_linear, matrix
from tidnorm.distill.modalities.text import Texts
from tidnorm.distill.objective import Objective
from tidnorm.distill.optimizer import Optimizer
from tidnorm.distill.preconditioner import Preconditioner
from tidnorm.distill.recipe import Recipe
from tidnorm.distill.refit import Refit
from tidnorm.distill.regression import regress
from tidnorm.distill.teacher_student import TeacherStudent
from tidnorm.distill.writers import find_writers
from tidnorm.layers.recognise import find_norms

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


def refitted(model, batches, steps=400, **recipe):
    pair = TeacherStudent(model, find_norms(model), batches[0], None)
    tokens = sum(batch.shape[:-1].numel() for batch in batches[1:])
    list(Refit(pair, Recipe(**recipe), steps).norms(batches[1:], tokens, 0, None))
    return pair.result(model).eval()


@torch.no_grad()
def error_after_refit(model, batches, **options):
    ours, theirs = refitted(model, batches, **options)(batches[0]), model(batches[0])
    return float((ours - theirs).square().sum() / theirs.square().sum())


def test_a_block_learns_a_norm_that_silences_tokens():
    torch.manual_seed(0)
    model, batches = FeedForward(threshold=0, massive=12), list(torch.randn(24, 1024, WIDTH))
    assert error_after_refit(model, batches) < 0.5 * error_after_refit(model, batches, block_rate=0)


def test_training_that_harms_a_block_is_undone():
    torch.manual_seed(0)
    model, batches = FeedForward(threshold=0, massive=12), list(torch.randn(4, 1024, WIDTH))
    harmed, untrained = (refitted(model, batches, block_rate=rate).state_dict() for rate in (50, 0))
    torch.testing.assert_close(harmed, untrained, rtol=0, atol=0)


def test_the_refit_removes_a_massive_activation():
    torch.manual_seed(0)
    model, batches = FeedForward(threshold=5, massive=100), torch.randn(9, 1024, WIDTH)
    model.norm.weight.data[0] = 1
    batches[:, ::64] = 10 * torch.eye(WIDTH)[1]
    assert error_after_refit(model, list(batches), block_rate=0) < 0.1
    assert error_after_refit(model, list(batches), block_rate=0, ridge=1e9) > 0.5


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


def test_first_tokens_stay_alike():
    @torch.no_grad()
    def variance_of_first_tokens(**recipe):
        return refitted(model, batches, **recipe)(batches[0])[:, 0].var(0).median()

    torch.manual_seed(0)
    model, batches = Decoder(), torch.randn(33, 128, 6, WIDTH)
    batches -= batches.mean(-1, keepdim=True)
    batches[..., 1] = 0
    batches[:, :, 0, 1] = 5
    assert variance_of_first_tokens() < 0.1
    assert variance_of_first_tokens(block_rate=0) > 0.3


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "gemma", "t5", "vit", "torch_post", "torch_pre"])
@torch.no_grad()
def test_every_feed_forward_block_is_found_and_no_attention_passes_for_one(name):
    model, batch = FAMILIES[name].build().eval(), FAMILIES[name].batch()
    with isolated(model):
        pair = TeacherStudent(model, find_norms(model), batch, None)
        found = find_writers(pair, batch).values()
    widths = {module: matrix(module).shape for module in pair.untied.values() if is_linear(module)}
    narrowing = [layer for layer, (outputs, inputs) in widths.items() if outputs == 16 and inputs > 16]
    ends = [writers.linear for writers in found if writers.block is not None]
    # The last block of torch's Pre-Norm encoder has no norm after it.
    assert ends and ends == narrowing[: len(ends)] and len(ends) >= len(narrowing) - (name == "torch_pre")


@pytest.mark.parametrize(("activation", "known"), [(F.silu, True), (torch.sin, False)])
@pytest.mark.parametrize("gate", [0, 1])
def test_a_gated_block_with_one_widening_layer(gate, activation, known):
    torch.manual_seed(0)
    up, down, x = nn.Linear(8, 48), nn.Linear(24, 8), 3 * torch.randn(50, 8)
    halves = up(x).chunk(2, -1)
    neurons = activation(halves[gate]) * halves[1 - gate]
    block = find_block([up, down], {up: x, down: neurons})
    assert block.neurons(x).equal(neurons) if known else block is None


def inputs_on_the_way(name, change):
    """The student's real rows at each norm, with `change` made to the writers of every norm before it."""
    model, batches = FAMILIES[name].build().eval(), [FAMILIES[name].batch(seed=seed) for seed in range(3)]
    pair = TeacherStudent(model, find_norms(model), batches[0])
    plan, seen = find_writers(pair, batches[0]), {}
    calibration = Calibration(pair, batches, plan)
    with calibration.running():
        for norm, writers in plan.items():
            seen[norm] = calibration.rows(norm, 1).x
            with calibration.changing(norm):
                change(norm, writers)
    return pair, batches, seen


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "vit", "torch_post"])
@torch.no_grad()
def test_carried_activations_are_those_of_a_rerun(name, monkeypatch):
    def change(norm, writers):
        for layer in writers.layers:
            layer.weight += 0.1 * torch.randn_like(layer.weight)

    monkeypatch.setattr(Calibration, "_restart", lambda *_: None)
    with isolated(nn.Identity()):
        last = list(inputs_on_the_way(name, lambda *_: None)[2])[-1]
        pair, batches, seen = inputs_on_the_way(
            name, lambda norm, writers: norm == last or change(norm, writers)
        )
        calls = [pair.study(batch).norms[-1] for batch in batches]
    rerun = torch.cat([real_rows(call.x, call.mask) for call in calls])
    torch.testing.assert_close(seen[last], rerun, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
@torch.no_grad()
def test_a_restart_hides_earlier_errors_from_later_norms(name):
    def spoil(norm, writers):
        if norm == second:
            writers.linear.weight += 0.1 * torch.randn_like(writers.linear.weight)

    before = inputs_on_the_way(name, lambda *_: None)[2]
    _, second, third, fourth, *_ = before
    after = inputs_on_the_way(name, spoil)[2]
    assert not after[third].allclose(before[third]) and after[fourth].equal(before[fourth])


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


@pytest.mark.parametrize("inputs", [10, 1026])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_learner_steps_along_the_whitened_gradient(transposed, inputs):
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(0)
    layer = Conv1D(6, inputs) if transposed else nn.Linear(inputs, 6)
    preconditioner, before = Preconditioner(layer, 0.15, torch.float32), matrix(layer).double()
    x = (torch.randn(5, 10, inputs) * torch.linspace(1, 10, inputs)).requires_grad_()
    dy = torch.randn(5, 10, 6) * torch.arange(1, 7)
    plain = layer(x)
    with preconditioner.in_place():
        y = layer(x)
    y.backward(dy)
    preconditioner.step(0.1)
    torch.testing.assert_close((y, x.grad), (plain, dy @ before.float()))

    x, dy = x.detach().flatten(0, 1).double(), dy.flatten(0, 1).double()
    moment = torch.block_diag(*(part.T @ part for part in x.chunk(1 if inputs == 10 else 2, 1)))
    damped = moment / moment.diagonal().mean() + 0.15 * torch.eye(inputs)
    squares = dy.square().sum(0)
    direction = (dy / (squares + 0.1 * squares.median()).sqrt()).T @ x @ damped.inverse()
    expected = -0.1 * before.norm() * direction / direction.norm()
    torch.testing.assert_close(matrix(layer) - before, expected, rtol=0, atol=1e-2 * float(expected.std()))


def test_a_linear_layer_with_its_own_forward_keeps_it_and_is_trained():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    torch.manual_seed(0)
    layers = Doubling(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 2)
    model, batch = nn.Sequential(*layers), torch.randn(4, 16, 8)
    pair = TeacherStudent(model, find_norms(model), batch, None)
    optimizer, plain = Optimizer(pair, Recipe(), 10), pair.student(batch)
    with optimizer.learning():
        torch.testing.assert_close(pair.student(batch), plain)
        Objective(pair, Recipe())(batch, 0)[0].backward()
    optimizer.step(0)
    assert not any(pair.student[index].weight.equal(model[index].weight) for index in (0, 2))


def test_the_sampled_kl_is_near_the_full_one():
    torch.manual_seed(0)
    model = hugging_face("llama", CAUSAL, **DECODER | {"vocab_size": 20_000})().eval()
    model.lm_head.weight.data *= 30
    pair = TeacherStudent(model, find_norms(model), FAMILIES["llama"].batch(), None)
    theirs = torch.randn(64, 16) + 3
    ours = theirs + 0.1 * torch.randn_like(theirs)
    target, other = (model.lm_head(side).double().log_softmax(-1) for side in (theirs, ours))
    full = F.kl_div(other, target, reduction="batchmean", log_target=True)
    assert pair.has_vocabulary and pair.teach(FAMILIES["llama"].batch()).logits is None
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


@pytest.mark.parametrize("seed", range(3))
def test_blending_changes_bodies_and_keeps_frames_and_padding(seed):
    rng = random.Random(seed)
    rows = [torch.tensor([1, *[5 + row] * rng.randint(0, 12), 2]) for row in range(40)]
    batch = sequences.pad([{"input_ids": row} for row in rows], 0)
    blended = Texts(hugging_face("bert", **ENCODER)(), [{"input_ids": row} for row in rows]).varied(
        batch, rng
    )
    ids, outside = blended["input_ids"], batch["input_ids"] < 5
    assert ids[outside].equal(batch["input_ids"][outside]) and (ids == 2).sum() == len(rows)
    assert 0.05 < (ids != batch["input_ids"])[~outside].float().mean() < 0.5


def test_odd_inputs_keep_the_frame_and_reach_the_full_length():
    model = hugging_face("roberta", **ENCODER)()
    odd = Texts(model, [{"input_ids": torch.tensor(ids)} for ids in ([1, 7, 8, 2], [1, 9, 2])])
    batches = [batch for some in odd.checks().values() for batch in some]
    rows = [row["input_ids"] for batch in batches for row in sequences.unpack(batch)]
    assert all(row[0] == 1 and row[-1] == 2 and (row == 2).sum() == 1 for row in rows)
    assert (min(map(len, rows)), max(map(len, rows))) == (3, 71)
    model(torch.full((1, 71), 7))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, 72), 7))


@pytest.mark.parametrize("seed", range(3))
def test_varied_and_odd_pairs_are_still_pairs(seed):
    rng, rows = random.Random(seed), []
    for _ in range(20):
        first, second = [1, *[7] * rng.randint(1, 5), 2], [*[8] * rng.randint(1, 20), 2]
        types = [0] * len(first) + [1] * len(second)
        rows.append({"input_ids": torch.tensor(first + second), "token_type_ids": torch.tensor(types)})
    texts = Texts(hugging_face("bert", **ENCODER)(), rows)
    for batch in (texts.varied(sequences.pad(rows, 0), rng), *(texts.odd(128, rng) for _ in range(20))):
        for row in sequences.unpack(batch):
            middle, end = (row["input_ids"] == 2).nonzero()[:, 0].tolist()
            assert set(row["input_ids"][1:middle].tolist()) == {7}
            assert row["token_type_ids"].tolist() == [0] * (middle + 1) + [1] * (end - middle)
