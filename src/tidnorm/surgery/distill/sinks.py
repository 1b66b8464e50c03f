"""Keeps attention sinks, such as a decoder's first token, alike without a norm.

In the teacher a sink holds a massive activation, so the norm shrinks everything else in it, and every sink
looks the same to the tokens that attend to it. Under a fixed scale, its own content would reach them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tidnorm.surgery.distill.linear import matrix
from tidnorm.surgery.distill.regression import predictor

_SINK, _DEEP_SINK = 4, 16  # A token's deviation, in times the median token's.
_FEWEST_SINKS = 8
_MOST_NOISE = 0.04  # How far other tokens may stray toward the sinks.
_MARKERS = 4
_OFF, _LARGEST_DROP, _LINEAR = -2.0, 8.0, 6.0  # Inputs of a neuron.


@dataclass(frozen=True)
class Sinks:
    """`inputs @ direction + offset` is near 1 on the sinks and near 0 on other tokens."""

    rows: Tensor
    deep: bool
    direction: Tensor
    offset: Tensor

    def variety(self, x: Tensor) -> float:
        """The sinks' variance in a typical channel, relative to the other tokens'."""
        return float(x[self.rows].var(0).median() / x[~self.rows].var(0).median())

    def silence(self, widening: Any, inputs: Tensor) -> None:
        """Switch the block's neurons off on the sinks, except for a few that mark them."""
        before = widening(inputs[self.rows])
        drops = (before.mean(0) + 2 * before.std(0) - _OFF).clamp(0, _LARGEST_DROP)
        drops[before.mean(0).topk(_MARKERS).indices] = 0
        matrix(widening).sub_(drops[:, None] * self.direction)
        widening.bias.sub_(drops * self.offset)

    def cancel(self, widening: Any, writer: Any, neurons: Tensor, inputs: Tensor, skip: Tensor) -> None:
        """Rewire a neuron a channel, and two more, to subtract the skip path on the sinks alone."""
        usual = inputs[~self.rows]
        mean, deviation = usual.mean(0), usual.std(0) + 0.1 * usual.std(0).median()
        apart = inputs[self.rows].mean(0) - mean
        # Each channel less its mean in either group, on top of a switch from off to the linear range.
        signals = (torch.eye(len(mean), device=mean.device) - apart[:, None] * self.direction) / deviation[
            :, None
        ]
        centres = -(mean + apart * self.offset) / deviation
        matrix(widening)[neurons] = (
            torch.cat([signals, torch.zeros_like(signals[:2])]) + 2 * _LINEAR * self.direction
        )
        widening.bias[neurons] = torch.cat([centres, centres.new_tensor([0, 2])]) + _LINEAR * (
            2 * self.offset - 1
        )
        slopes = ((usual - mean) * skip[~self.rows]).mean(0) / usual.var(0).clamp(min=1e-20)
        outgoing = -slopes * deviation
        matrix(writer)[:, neurons] = torch.cat(
            [outgoing.diag(), -outgoing[:, None], 0 * outgoing[:, None]], 1
        )


def find_sinks(inputs: Tensor, deviations: Tensor) -> Sinks | None:
    """The tokens that the next norm shrinks most, if the block's inputs tell them cleanly from the others."""
    ratios = deviations / deviations.median()
    rows = ratios > _SINK
    if rows.sum() < _FEWEST_SINKS:
        return None
    direction = predictor(inputs, rows.float())
    scores = inputs @ direction
    usual = scores[~rows].mean()
    distance = scores[rows].mean() - usual
    if not scores[~rows].std() < _MOST_NOISE * distance:
        return None
    return Sinks(rows, bool(ratios[rows].median() > _DEEP_SINK), direction / distance, -usual / distance)
