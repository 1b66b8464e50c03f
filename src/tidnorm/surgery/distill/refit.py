"""The student's starting point, in closed form.

Norm by norm, the layer that writes to the norm's input is refitted by least squares, so that a fixed scale
gives what the teacher's norm gave. This removes massive activations, which a constant divisor would let
through, and each fit makes up for the errors of those before it.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tidnorm.batches import Batch
from tidnorm.surgery.distill import gates
from tidnorm.surgery.distill.affine import StandIn
from tidnorm.surgery.distill.calibration import Calibration, Rows
from tidnorm.surgery.distill.linear import matrix
from tidnorm.surgery.distill.pair import Pair
from tidnorm.surgery.distill.recipe import Recipe
from tidnorm.surgery.distill.regression import Fit, regress
from tidnorm.surgery.distill.scale import fit_scale
from tidnorm.surgery.distill.sinks import find_sinks
from tidnorm.surgery.distill.writers import Writers, find_writers, recent_layers

_GATE_RIDGE = 0.02
_VARIETY_TO_SILENCE, _VARIETY_TO_CANCEL = 0.02, 0.04


@torch.no_grad()
def refit(pair: Pair, batches: Iterable[Batch], recipe: Recipe, advance: Callable[[], None]) -> int:
    """Returns the number of tokens used."""
    calibration = Calibration(pair, batches, recipe.calibration_tokens)
    example = calibration.batches[0]
    for name, recent in recent_layers(pair, example).items():
        stand_in, writers = pair.stand_ins[name], find_writers(pair, name, recent, example)
        rows = calibration.rows(name, writers.layers)
        _weigh_channels(stand_in, rows.target)
        if writers.linear is None or not _WriterFit(calibration, name, writers, rows, recipe).apply():
            fit_scale(stand_in, rows, writers.tables)
        advance()
    return calibration.tokens


def _weigh_channels(stand_in: StandIn, target: Tensor) -> None:
    """Errors count relative to the output's variance: no outlier dominates, and a dead channel is free."""
    variance = target.var(0, correction=0) * stand_in.teacher_gain.square()
    weights = 1 / (variance + variance.median() + 1e-12)
    stand_in.error_weights.copy_(weights / (weights @ variance).clamp(min=1e-6))


class _WriterFit:
    """Refits the linear layer before one norm. A feed-forward block may have some neurons rewired first."""

    def __init__(
        self, calibration: Calibration, name: str, writers: Writers, rows: Rows, recipe: Recipe
    ) -> None:
        assert writers.gain is not None
        self._observe = lambda: calibration.rows(name, writers.layers)
        self._pair, self._rows, self._recipe, self._gain = calibration.pair, rows, recipe, writers.gain
        self._writer: Any = writers.linear
        self._widening: Any = writers.widening
        self._stand_in = calibration.pair.stand_ins[name]
        self._weights = self._stand_in.error_weights * self._stand_in.teacher_gain.square()

    def apply(self) -> bool:
        fit = self._regress() if self._widening is None else self._fit_block()
        if fit is None:
            return False
        # Damped, because a learned gain after the layer may be near zero in some channels.
        inverse = self._gain / self._gain.square().clamp(
            min=1e-2 * float(self._gain.square().median()) + 1e-20
        )
        matrix(self._writer).add_(inverse[:, None] * fit.update)
        self._stand_in.log_scale.fill_(fit.scale.log())
        if self._writer.bias is None:
            self._stand_in.shift.copy_(fit.scale * fit.offset)
        else:
            self._writer.bias.add_(inverse * fit.offset)
        return True

    def _regress(self, ridge: Tensor | None = None) -> Fit | None:
        x, target, _, (features, *_) = self._rows
        # A neuron that writes much may change much, or part of a massive activation would stay.
        sizes = matrix(self._writer).square().sum(0)
        freedom = (sizes / sizes.median().clamp(min=1e-20)).clamp(1, 1e3)
        ridges = (self._recipe.ridge if ridge is None else ridge) / freedom
        return regress(features, x, target, self._weights, ridges)

    def _skip(self) -> Tensor:
        with self._pair.autocast():
            return self._rows.x - self._gain * self._writer(self._rows.inputs[0])

    def _fit_block(self) -> Fit | None:
        inputs, width = self._rows.inputs[1], len(self._weights)
        sinks = find_sinks(inputs, self._rows.deviation)
        if sinks is not None and sinks.variety(self._rows.x) > _VARIETY_TO_SILENCE:
            sinks.silence(self._widening, inputs)
            self._rows = self._observe()
        if (fit := self._regress()) is None:
            return None
        skip = self._skip()
        if sinks is not None and sinks.deep and sinks.variety(skip) > _VARIETY_TO_CANCEL:
            neurons = gates.spare_neurons(self._writer, fit, self._weights, width + 2)
            sinks.cancel(self._widening, self._writer, neurons, inputs, skip / self._gain)
            self._rows = self._observe()
            return self._regress()
        gains = gates.token_gains(skip, self._rows.target, self._weights)
        usual = gains if sinks is None else gains[~sinks.rows]
        if usual.quantile(0.9) - usual.quantile(0.1) > self._recipe.gate_spread:
            return self._try_gates(gains, fit)
        return fit

    def _try_gates(self, gains: Tensor, plain: Fit) -> Fit:
        """Keep the gates if they fit better than the neurons that they replace, else put those back."""
        before = {layer: copy.deepcopy(layer.state_dict()) for layer in (self._writer, self._widening)}
        neurons = gates.spare_neurons(self._writer, plain, self._weights, len(self._weights) + 1)
        gates.make_gates(self._widening, self._writer, neurons, self._rows.inputs[1], gains)
        self._rows = self._observe()
        ridge = torch.full_like(self._rows.inputs[0][0], self._recipe.ridge)
        gated = self._regress(ridge.index_fill_(0, neurons, _GATE_RIDGE))
        if gated is not None and gated.error < 0.95 * plain.error:
            return gated
        for layer, state in before.items():
            layer.load_state_dict(state)
        return plain
