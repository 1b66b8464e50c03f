"""Some batches, what the teacher's norms make of them, and the student's activations beside that."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch
from tidnorm._core.errors import InputError
from tidnorm._core.tensors import real_rows
from tidnorm.distill.affine import ChannelAffine
from tidnorm.distill.teacher_student import TeacherStudent
from tidnorm.distill.writers import Writers

_MOST_BATCHES, _MOST_BYTES = 512, 2**32
_TOKENS_FOR_A_LAYER = 18_000  # A regression needs fewer than the training of a block.
_SINK = 4  # A token's deviation, in times the median token's.


class Rows(NamedTuple):
    """The real tokens at one norm.

    Attributes:
        x: The student's input to the norm.
        target: The teacher's input, standardised.
        written: The output of the linear layer that writes to `x`, or zeros.
        inputs: The student's input to each of the writers' `readers`.
    """

    x: Tensor
    target: Tensor
    written: Tensor
    inputs: list[Tensor]


class _Target(NamedTuple):
    standardised: Tensor
    deviation: Tensor


class Calibration:
    def __init__(self, pair: TeacherStudent, batches: Iterable[Batch], tokens: int) -> None:
        self._pair, self.tokens = pair, 0
        self.batches: list[Batch] = []
        self._targets: list[dict[str, _Target]] = []
        self._sink_deviations: dict[str, Tensor] = {}
        size = 0
        for batch in batches:
            trace = pair.teach(batch)
            if not trace.norms[-1].y.isfinite().all():
                raise InputError(
                    "The model itself gives a NaN or an infinity on some of these batches. "
                    "Leave those out, and fill any padding with finite values."
                )
            targets = {}
            for name, x, _, _ in reversed(trace.norms):  # A norm's first call stands for all.
                target, deviation = pair.stand_ins[name].standardised(x)
                targets[name] = _Target(target.half(), deviation)  # Standardised values fit.
            self.batches.append(batch)
            self._targets.append(targets)
            self.tokens += trace.tokens
            size += sum(target.standardised.nbytes for target in targets.values())
            if self.tokens >= tokens or len(self.batches) == _MOST_BATCHES or size >= _MOST_BYTES:
                break

    def restart_from(self, name: str) -> None:
        """For the rows of later norms, the student goes on from the teacher's values at this one.

        A fit that chased the errors of all before it would mostly learn noise. Attention sinks, such as a
        decoder's first token, keep their errors, since it takes several blocks to make them all alike.
        """
        deviations = [targets[name].deviation.flatten() for targets in self._targets if name in targets]
        self._sink_deviations[name] = _SINK * torch.cat(deviations).median()

    def rows(self, name: str, writers: Writers) -> Rows:
        """Run the student as it now is, up to the norm."""
        inputs: dict[nn.Module, Tensor] = {}
        outputs: dict[nn.Module, Tensor] = {}

        def keep(layer: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
            inputs[layer] = args[0]
            if layer is writers.linear:
                outputs[layer] = output.clone()  # The model may add to it in place.

        used = [entry for entry in zip(self.batches, self._targets, strict=True) if name in entry[1]]
        if writers.linear is not None and writers.block is None:
            used = used[: math.ceil(len(used) * _TOKENS_FOR_A_LAYER / self.tokens)]
        parts = []
        for batch, targets in used:
            with ExitStack() as hooks:
                for layer in {*writers.readers, *([] if writers.linear is None else [writers.linear])}:
                    hooks.enter_context(layer.register_forward_hook(keep))
                for earlier in self._sink_deviations.keys() & targets.keys() - {name}:
                    restart = partial(_restart, [targets[earlier]], self._sink_deviations[earlier])
                    hooks.enter_context(self._pair.stand_ins[earlier].register_forward_pre_hook(restart))
                _, x, _, mask = self._pair.study(batch, until=name).norms[-1]
            written = (
                torch.zeros_like(x) if writers.linear is None else outputs[writers.linear].reshape(x.shape)
            )
            read = [_beside(x, layer, inputs[layer]) for layer in writers.readers]
            parts.append(
                [real_rows(tensor, mask) for tensor in (x, targets[name].standardised, written, *read)]
            )
        x, target, written, *read = (torch.cat(column) for column in zip(*parts, strict=True))
        return Rows(x.float(), target.float(), written, read)


def _restart(
    pending: list[_Target], sink_deviation: Tensor, stand_in: ChannelAffine, args: tuple[Tensor]
) -> None:
    """In place, because a Pre-Norm model goes on with the norm's input."""
    if pending:
        (x,), (target, deviation) = args, pending.pop()
        ideal = (target - stand_in.shift) / stand_in.log_scale.exp()
        x.copy_(torch.where(deviation > sink_deviation, x, ideal))


def _beside(x: Tensor, layer: nn.Module, inputs: Tensor) -> Tensor:
    """A layer's input, with a row for each token of `x`."""
    if isinstance(layer, nn.Embedding):
        return inputs[..., None].expand(*x.shape[:-1], 1)
    return inputs.reshape(*x.shape[:-1], -1)
