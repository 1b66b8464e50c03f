"""The student's starting point, norm by norm.

The layer that writes to a norm's input is refitted by least squares, so that a fixed scale gives what the
teacher's norm gave. This removes massive activations, which a constant divisor would let through. If that
layer ends a feed-forward block, the block is then trained.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from tidnorm._core.batches import Batch
from tidnorm.distill.affine import ChannelAffine
from tidnorm.distill.calibration import Calibration, Rows
from tidnorm.distill.linear import matrix
from tidnorm.distill.recipe import Recipe
from tidnorm.distill.reconstruction import reconstruct_block
from tidnorm.distill.regression import regress
from tidnorm.distill.scale import fit_scale
from tidnorm.distill.teacher_student import TeacherStudent
from tidnorm.distill.writers import Writers, find_writers, recent_layers

_ROWS_TO_START_A_BLOCK = 10_000


class Refit:
    """`steps` is that of the training to follow. A short run gets a short refit."""

    def __init__(self, pair: TeacherStudent, batches: Iterable[Batch], recipe: Recipe, steps: int) -> None:
        self._pair, self._recipe, self._block_steps = pair, recipe, recipe.block_steps(steps)
        self._calibration = Calibration(pair, batches, recipe.calibration_tokens(steps))
        self.tokens = self._calibration.tokens

    @torch.no_grad()
    def norms(self, done: int) -> Iterator[None]:
        """Refit the norms after the first `done`, and yield after each."""
        pair, calibration = self._pair, self._calibration
        example = calibration.batches[0]
        for number, (name, recent) in enumerate(recent_layers(pair, example).items()):
            writers = find_writers(pair, name, recent, example)
            if writers.block is not None:
                calibration.restart_from(name)
            if number >= done:
                self._fit(pair.stand_ins[name], writers, calibration.rows(name, writers))
                yield

    def _fit(self, stand_in: ChannelAffine, writers: Writers, rows: Rows) -> None:
        _weigh_channels(stand_in, rows.target)
        if writers.linear is None or not self._fit_writer(stand_in, writers, rows):
            fit_scale(stand_in, rows, writers.tables)
        if writers.block is not None:
            reconstruct_block(self._pair, stand_in, writers, rows, self._recipe, self._block_steps)

    def _fit_writer(self, stand_in: ChannelAffine, writers: Writers, rows: Rows) -> bool:
        writer: Any = writers.linear
        x, target, features = rows.x, rows.target, rows.inputs[0]
        if writers.block is not None:
            chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[
                :_ROWS_TO_START_A_BLOCK
            ]
            with self._pair.autocast():
                x, target, features = x[chosen], target[chosen], writers.block.neurons(features[chosen])
        # A neuron that writes much may change much, or part of a massive activation would stay.
        sizes = matrix(writer).square().sum(0)
        freedom = (sizes / sizes.median().clamp(min=1e-20)).clamp(1, 1e3)
        fit = regress(features.float(), x, target, stand_in.standard_weights, self._recipe.ridge / freedom)
        if fit is None:
            return False
        # Damped, because a learned gain after the layer may be near zero in some channels.
        squares = writers.gain.square()
        inverse = writers.gain / squares.clamp(min=1e-2 * float(squares.median()) + 1e-20)
        matrix(writer).add_(inverse[:, None] * fit.update)
        stand_in.log_scale.fill_(fit.scale.log())
        if writer.bias is None:
            stand_in.shift.copy_(fit.scale * fit.offset)
        else:
            writer.bias.add_(inverse * fit.offset)
        return True


def _weigh_channels(stand_in: ChannelAffine, target: Tensor) -> None:
    """Errors count relative to the output's variance: no outlier dominates, and a dead channel is free."""
    variance = target.var(0, correction=0) * stand_in.teacher_gain.square()
    weights = 1 / (variance + variance.median() + 1e-12)
    stand_in.error_weights.copy_(weights / (weights @ variance).clamp(min=1e-6))
