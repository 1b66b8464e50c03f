"""Rebuilds, from a feed-forward block's neurons, a norm that the model uses as a gate.

Trained models silence some tokens by writing a huge value to one channel, so that the norm shrinks all the
others. No linear map can do that, but neurons can.
"""

from typing import Any

import torch
from torch import Tensor

from tidnorm.surgery.distill.linear import matrix
from tidnorm.surgery.distill.regression import Fit, predictor

_SIGNAL_SIZE = 0.3  # Small enough for the activation to be near linear, large enough for bf16.
_GATE_SIZE = 0.6  # The slope of GELU and its kin rises over about this range.


def token_gains(skip: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """By how much the teacher scales each token's skip path, relative to the typical token."""
    skip, target = skip - skip.mean(0), target - target.mean(0)
    gains = ((skip * target) @ weights) / (skip.square() @ weights).clamp(min=1e-20)
    return gains / gains.median()


def spare_neurons(writer: Any, fit: Fit, weights: Tensor, count: int) -> Tensor:
    """The neurons whose work the others can best take over."""
    outgoing = (matrix(writer) + fit.update).square().T @ weights
    return (outgoing / torch.cholesky_inverse(fit.factor).diagonal()).argsort()[:count]


def make_gates(widening: Any, writer: Any, neurons: Tensor, inputs: Tensor, gains: Tensor) -> None:
    """Rewire `neurons` to be gates that write nothing yet. `inputs` are the block's, a row for each gain.

    For small `v`, `act(g + v) = act(g) + v * act'(g)`, which is `v` times a gate. So one neuron a channel,
    and one more to cancel `act(g)`, can scale each token's skip path.
    """
    mean, deviation = inputs.mean(0), inputs.std(0)
    gate = predictor(inputs, gains)
    gate *= _GATE_SIZE / (inputs @ gate).std()
    signals = torch.diag(_SIGNAL_SIZE / (deviation + 0.1 * deviation.median()))
    rows = torch.cat([signals, torch.zeros_like(signals[:1])]) + gate
    matrix(widening)[neurons] = rows
    widening.bias[neurons] = -rows @ mean
    matrix(writer)[:, neurons] = 0
