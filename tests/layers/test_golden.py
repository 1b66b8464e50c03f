"""rbn.json holds outputs of the RBN authors' own layer, balanced.json those of an independent prototype."""

import json
from pathlib import Path

import pytest
import torch
from support.oracle import error

import tidnorm

GOLDEN = Path(__file__).parents[1] / "golden"
RBN = {key: torch.tensor(value) for key, value in json.loads((GOLDEN / "rbn.json").read_text()).items()}
MASK = RBN["mask"].bool()


def start(layer, device):
    names = ("weight", "bias", "running_mean", "running_var")
    layer.load_state_dict({name: RBN[name] for name in names})
    x = RBN["x"].to(device, copy=True).requires_grad_()
    return x, layer.to(device)(x, MASK.to(device))


def assert_gradients(layer, x, y, expected):
    y.backward((RBN["grad_y"] * MASK[..., None]).to(y.device))
    assert error(y[MASK], torch.as_tensor(expected["y"])[MASK]) < 1e-4
    assert error(x.grad[MASK], torch.as_tensor(expected["grad_x"])[MASK]) < 1e-4
    assert error(layer.weight.grad, torch.as_tensor(expected["grad_weight"])) < 1e-4
    assert error(layer.bias.grad, torch.as_tensor(expected["grad_bias"])) < 1e-4


@pytest.mark.parametrize("kind", [tidnorm.MaskedBatchNorm, tidnorm.RegularizedBatchNorm])
def test_one_training_step_then_eval(kind, device):
    layer = kind(4)
    x, y = start(layer, device)
    assert_gradients(layer, x, y, RBN)
    assert error(layer.running_mean, RBN["next_running_mean"]) < 1e-4
    assert error(layer.running_var, RBN["next_running_var"]) < 1e-4
    assert error(layer.take_tid(), torch.tensor([RBN["mean_tid"], RBN["var_tid"], 1])) < 1e-4
    assert error(start(layer.eval(), device)[1][MASK], RBN["y_eval"][MASK]) < 1e-4


@pytest.mark.parametrize("name", ["penalty", "penalty_l1"])
def test_penalty(name, device):
    layer = tidnorm.RegularizedBatchNorm(4, 0.1, 0.01, l1_variance=name == "penalty_l1")
    x, _ = start(layer, device)
    penalty = tidnorm.penalty(layer)
    penalty.backward()
    assert error(penalty, RBN[name]) < 1e-4
    assert error(x.grad, RBN[f"{name}_grad_x"]) < 1e-4


@pytest.mark.parametrize("phase", ["scheduled", "unscheduled", "frozen"])
def test_balanced(phase, device):
    layer = tidnorm.BalancedBatchNorm(4, total_steps=None if phase == "unscheduled" else 100)
    start(layer, device)
    if phase == "frozen":
        tidnorm.freeze(layer)
    x = RBN["x"].to(device, copy=True).requires_grad_()
    assert_gradients(layer, x, layer(x, MASK), json.loads((GOLDEN / "balanced.json").read_text())[phase])
