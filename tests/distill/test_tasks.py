"""Each task's judgement, on outputs whose verdict can be worked out by hand."""

import math
import random
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tidnorm.distill.outputs import named_outputs
from tidnorm.distill.tasks import edit_distance, ranked_alike, task_of


def judged(name, ours, theirs, **config):
    model = nn.Module()
    model.config = SimpleNamespace(**config)
    task = task_of(model, name, theirs, has_vocabulary=False)
    tally = task.tally(ours.flatten(0, -2), theirs.flatten(0, -2))
    return task.name, tally.agreed / tally.decisions, tally.lost / tally.at_stake


def test_a_changed_label_costs_what_the_teacher_gave_it():
    theirs = torch.tensor([[0.5001, 0.4999], [0.9, 0.1], [0.2, 0.8]]).log()
    ours = torch.tensor([[0.0, 1], [0, 1], [0, 1]])
    assert judged("logits", ours, theirs) == ("label", 1 / 3, pytest.approx(0.8002 / 2.2001))


def test_tokens_outside_any_entity_do_not_hide_lost_entities():
    theirs = 30 * nn.functional.one_hot(torch.tensor([[1] * 96 + [0, 0, 2, 2]])).float()
    ours = 30 * nn.functional.one_hot(torch.tensor([[1] * 95 + [2, 0, 1, 2, 1]])).float()
    assert judged("logits", ours, theirs, id2label={0: "PER", 1: "O", 2: "LOC"}) == (
        "entity",
        0.4,
        pytest.approx(0.6),
    )
    assert judged("logits", ours, theirs)[:2] == ("token", 0.97)


def test_each_of_several_labels_is_a_decision():
    theirs, ours = torch.tensor(
        [[[30.0, -30, -30, 30], [30, -30, -30, -30]], [[9, -9, -9, -9], [9, -9, -9, -9]]]
    )
    assert judged("logits", ours, theirs, problem_type="multi_label_classification")[:2] == ("labels", 2 / 3)


def test_an_answer_agrees_only_if_it_ends_alike_too():
    def output(start, end):
        return named_outputs(
            {"start_logits": 30 * torch.eye(6)[None, start], "end_logits": 30 * torch.eye(6)[None, end]}
        )

    ((name, theirs),) = output(1, 3).items()
    assert judged(name, output(1, 4)[name], theirs) == ("answer span", 0, pytest.approx(1 / 7))
    assert judged(name, output(4, 5)[name], theirs) == ("answer span", 0, pytest.approx(1))
    assert judged(name, theirs, theirs) == ("answer span", 1, 0)


def test_an_embedding_of_the_right_direction_and_the_wrong_size_is_lost():
    theirs = torch.tensor([[3.0, 4]])
    assert judged("output", 2 * theirs, theirs) == ("embedding", pytest.approx(1), pytest.approx(0.5))
    turned = 5 * torch.tensor([[math.cos(math.atan2(4, 3) + 0.3), math.sin(math.atan2(4, 3) + 0.3)]])
    assert judged("output", turned, theirs)[1:] == pytest.approx((math.cos(0.3), 1 - math.cos(0.3)), rel=1e-4)


def test_a_ranking_counts_pairs():
    assert ranked_alike(torch.tensor([1.0, 3, 2, 9]), torch.tensor([10.0, 20, 30, 40])) == pytest.approx(
        5 / 6
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_edit_distance_is_that_of_its_definition(seed):
    @cache
    def defined(a, b):
        if not (a and b):
            return len(a + b)
        return min(defined(a[1:], b) + 1, defined(a, b[1:]) + 1, defined(a[1:], b[1:]) + (a[0] != b[0]))

    rng = random.Random(seed)
    words = ["".join(rng.choices("abc", k=rng.randint(0, 9))) for _ in range(2)]
    assert edit_distance(*words) == defined(*words)
