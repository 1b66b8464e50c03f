"""The student's starting point, norm by norm.

The layer that writes to a norm's input is refitted by least squares, so that a fixed scale gives what the
teacher's norm gave. This removes massive activations, which a constant divisor would let through. If that
layer ends a feed-forward block, the block is then trained.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch
from tidnorm.distill.affine import ChannelAffine
from tidnorm.distill.calibration import Calibration, Rows
from tidnorm.distill.linear import matrix
from tidnorm.distill.recipe import Recipe
from tidnorm.distill.reconstruction import reconstruct_block
from tidnorm.distill.regression import regress
from tidnorm.distill.scale import fit_scale
from tidnorm.distill.teacher_student import TeacherStudent
from tidnorm.distill.writers import Writers, find_writers

_ROWS_TO_START_A_BLOCK = 10_000


class Refit:
    """`steps` is that of the training to follow. A short run gets a short refit."""

    def __init__(self, pair: TeacherStudent, recipe: Recipe, steps: int) -> None:
        self._pair, self._recipe, self._block_steps = pair, recipe, recipe.block_steps(steps)

    @torch.no_grad()
    def norms(
        self, batches: Sequence[Batch], tokens: int, done: int, restore: Callable[[list[nn.Module]], None]
    ) -> Generator[None, None, None]:
        """Refit the norms after the first `done`, and yield after each.

        The modules of those first ones are given to `restore`, each when its turn comes, so that a resumed
        run rounds as one left alone.
        """
        plan = find_writers(self._pair, batches[0])
        calibration = Calibration(self._pair, batches, plan)
        with calibration.running():
            for number, (name, writers) in enumerate(plan.items()):
                stand_in = self._pair.stand_ins[name]
                with calibration.changing(name):
                    if number < done:
                        restore([stand_in, *writers.layers])
                    elif (rows := calibration.rows(name, tokens)) is not None:
                        self._fit(stand_in, writers, rows)
                        del rows
                if number >= done:
                    yield

    def _fit(self, stand_in: ChannelAffine, writers: Writers, rows: Rows) -> None:
        _weigh_channels(stand_in, rows.target)
        if not stand_in.refitted:
            return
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
