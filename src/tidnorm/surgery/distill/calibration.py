"""A few batches, what the teacher's norms make of them, and the student's activations beside that."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tidnorm.batches import Batch
from tidnorm.errors import InputError
from tidnorm.surgery.distill.pair import Pair, real_rows
from tidnorm.surgery.routing.trials import unwatched

_MOST_BATCHES = 256


class Rows(NamedTuple):
    """The real tokens at one norm.

    Attributes:
        x: The student's input to the norm.
        target: The teacher's input, standardised.
        deviation: What the teacher divided by.
        inputs: The student's input to each of the layers asked for.
    """

    x: Tensor
    target: Tensor
    deviation: Tensor
    inputs: list[Tensor]


class Calibration:
    def __init__(self, pair: Pair, batches: Iterable[Batch], tokens: int) -> None:
        self.pair, self.tokens = pair, 0
        self.batches: list[Batch] = []
        self._targets: list[dict[str, tuple[Tensor, Tensor]]] = []
        dtype = torch.float16 if pair.bf16 else torch.float32  # Standardised values fit either.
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
                targets[name] = target.to(dtype), deviation
            self.batches.append(batch)
            self._targets.append(targets)
            self.tokens += trace.tokens
            if self.tokens >= tokens or len(self.batches) == _MOST_BATCHES:
                break

    def rows(self, name: str, layers: Sequence[nn.Module]) -> Rows:
        """Run the student as it now is, up to the norm."""
        latest: dict[nn.Module, Tensor] = {}

        def keep(layer: nn.Module, args: tuple[Tensor]) -> None:
            if not unwatched.get():  # Else the search for a mask is trying other inputs.
                latest[layer] = args[0]

        parts = []
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(keep))
            for batch, targets in zip(self.batches, self._targets, strict=True):
                if name in targets:
                    _, x, _, mask = self.pair.study(batch, until=name).norms[-1]
                    inputs = [_beside(x, layer, latest[layer]) for layer in layers]
                    parts.append([real_rows(tensor, mask) for tensor in (x, *targets[name], *inputs)])
        columns = (torch.cat(column) for column in zip(*parts, strict=True))
        x, target, deviation, *inputs = (t.float() if t.is_floating_point() else t for t in columns)
        return Rows(x, target, deviation[:, 0], inputs)


def _beside(x: Tensor, layer: nn.Module, inputs: Tensor) -> Tensor:
    """A layer's input, with a row for each token of `x`."""
    if isinstance(layer, nn.Embedding):
        return inputs[..., None].expand(*x.shape[:-1], 1)
    return inputs.reshape(*x.shape[:-1], -1)
