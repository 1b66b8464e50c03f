"""Trains one feed-forward block, by itself, to do the work of the norm after it as well as its own.

Models use a norm as a gate: a huge value in one channel shrinks the token's other channels. Neurons can learn
that, but only in steps far larger than the whole model could bear. Alone, a block is also cheap to train.
"""

import copy
import math
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from tidnorm.distill.affine import ChannelAffine
from tidnorm.distill.calibration import Rows
from tidnorm.distill.objective import weighted_error
from tidnorm.distill.optimizer import step_adam
from tidnorm.distill.preconditioner import Preconditioner
from tidnorm.distill.recipe import Recipe
from tidnorm.distill.teacher_student import TeacherStudent
from tidnorm.distill.writers import Writers

_LARGE_ERROR = 0.05  # A block with less gets fewer and smaller steps.
_MOST_EPOCHS = 10
_CHECKED_ROWS = 2048
_VECTOR_RATE = 1 / 15  # Relative to that of the matrices.


def reconstruct_block(
    pair: TeacherStudent, stand_in: ChannelAffine, writers: Writers, rows: Rows, recipe: Recipe, steps: int
) -> None:
    """Takes up to `steps` steps, and undoes them unless they help on tokens that were kept aside."""
    block, writer = writers.block, writers.linear
    assert block is not None and writer is not None
    weights, skip = stand_in.standard_weights, rows.x - writers.gain * rows.written

    def error(chosen: Tensor) -> Tensor:
        with pair.autocast():
            written = writer(block.neurons(rows.inputs[0][chosen]))
        x = torch.addcmul(skip[chosen], written, writers.gain)
        standardised = torch.addcmul(stand_in.shift, x, stand_in.log_scale.exp())
        return weighted_error(standardised, rows.target[chosen], weights)

    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(skip), generator=generator)
    checked, trained = order.tensor_split([min(_CHECKED_ROWS, len(order) // 8)])
    before = float(error(checked))
    if not before > 0:  # Exact already, or too few rows to keep any aside.
        return
    need = min(1.0, before / _LARGE_ERROR)
    size = min(recipe.step_tokens, len(trained))
    steps = min(math.ceil(steps * need**0.75), _MOST_EPOCHS * len(trained) // size)
    rate = recipe.block_rate * math.sqrt(need)

    parts = nn.ModuleList([*block.widening, writer, stand_in])
    start = copy.deepcopy(parts.state_dict())
    learners = [
        Preconditioner(layer, recipe.block_damping, pair.dtype) for layer in (*block.widening, writer)
    ]
    biases = [bias for layer in block.widening if isinstance(bias := layer.bias, Tensor)]
    adam = torch.optim.Adam([{"params": [*stand_in.parameters(), *biases], "peak": rate * _VECTOR_RATE}])
    with ExitStack() as stack, torch.enable_grad():
        for preconditioner in learners:
            stack.enter_context(preconditioner.in_place())
        for bias in biases:
            stack.callback(bias.requires_grad_().requires_grad_, False)
        for step in range(steps):
            error(trained[torch.randint(len(trained), (size,), generator=generator)]).backward()
            share = recipe.schedule(step, steps)
            for preconditioner in learners:
                preconditioner.step(share * rate)
            step_adam(adam, share)
    if not error(checked) < before:
        parts.load_state_dict(start)
