"""Some batches, on their way through the teacher and the student, which both wait at each norm in turn.

Each pass is a greenlet, so the activations are carried forward and no layer runs twice. Where the refit
changes the layers before a norm, the waiting passes' input to it is changed in place: a Pre-Norm model goes
on with that very tensor.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from tidnorm._core.batches import Batch
from tidnorm._core.isolation import override
from tidnorm._core.tensors import real_rows
from tidnorm.distill.survey import SINK
from tidnorm.distill.teacher_student import TeacherStudent
from tidnorm.distill.writers import Writers

_TOKENS_FOR_A_LAYER = 18_000  # A regression needs fewer than the training of a block.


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


class _Pass(greenlet):
    """It waits at the norm `name`, with what that and the layers since the norm before were given."""

    name: str | None = None
    x: Tensor
    mask: Tensor | None
    inputs: dict[nn.Module, Tensor]
    outputs: dict[nn.Module, Tensor]

    def advance(self) -> None:
        self.name, self.inputs, self.outputs = None, {}, {}
        self.switch()


class Calibration:
    def __init__(self, pair: TeacherStudent, batches: Sequence[Batch], plan: dict[str, Writers]) -> None:
        self._pair, self._batches, self._plan = pair, batches, plan
        self._done: set[str] = set()
        self._passes: list[tuple[_Pass, _Pass]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        pair = self._pair
        with ExitStack() as stack:
            stack.enter_context(pair.unrecorded())
            for name, stand_in in pair.stand_ins.items():
                override(stack, stand_in, "on_input", partial(self._wait, name))
                hook = partial(self._wait_in_teacher, name)
                stack.enter_context(pair.teacher.get_submodule(name).register_forward_pre_hook(hook))
            for writers in self._plan.values():
                for layer in writers.readers:
                    stack.enter_context(layer.register_forward_pre_hook(_keep_input))
                if writers.linear is not None:
                    stack.enter_context(writers.linear.register_forward_hook(_keep_output))
            stack.callback(self._passes.clear)
            for batch in self._batches:
                both = [_Pass(partial(pair.run, side, batch)) for side in (pair.student, pair.teacher)]
                self._passes.append((both[0], both[1]))
                for one in both:
                    stack.callback(one.throw)
            with pair.autocast():
                for one in (one for both in self._passes for one in both):
                    one.advance()
            yield

    def rows(self, name: str, tokens: int) -> Rows | None:
        """None if no batch has reached this norm. `tokens` is the size of all the batches."""
        writers, waiting, parts = self._plan[name], self._waiting_at(name), []
        if writers.linear is not None and writers.block is None:
            waiting = waiting[: math.ceil(len(waiting) * _TOKENS_FOR_A_LAYER / tokens)]
        for ours, theirs in waiting:
            x, target = ours.x, self._pair.stand_ins[name].standardised(theirs.x)[0]
            written = torch.zeros_like(x) if writers.linear is None else ours.outputs[writers.linear]
            read = [_beside(x, layer, ours.inputs[layer]) for layer in writers.readers]
            parts.append(
                [real_rows(tensor, ours.mask) for tensor in (x, target, written.reshape(x.shape), *read)]
            )
        if not parts:
            return None
        x, target, written, *read = (torch.cat(column) for column in zip(*parts, strict=True))
        return Rows(x.float(), target, written, read)

    @contextmanager
    def changing(self, name: str) -> Iterator[None]:
        """Change the norm's writers in here. The passes then go on as if they had run the changed ones."""
        writers, waiting = self._plan[name], self._waiting_at(name)
        tables = {table: table.weight.clone() for table in writers.tables}
        yield
        stand_in = self._pair.stand_ins[name]
        with self._pair.autocast():
            for ours, _ in waiting:
                for table, before in tables.items():
                    ids = ours.inputs[table]
                    ours.x += table.weight[ids] - before[ids]
                if writers.linear is not None and stand_in.refitted:
                    read, before = ours.inputs[writers.readers[0]], ours.outputs[writers.linear]
                    written = writers.linear(read if writers.block is None else writers.block.neurons(read))
                    ours.x += writers.gain * (written.float() - before).reshape(ours.x.shape)
            if writers.block is not None and waiting and stand_in.refitted:
                self._restart(name, waiting)
            self._done.add(name)
            for one in (one for both in self._passes for one in both if one.name == name):
                one.advance()

    def _restart(self, name: str, waiting: list[tuple[_Pass, _Pass]]) -> None:
        """For the rows of later norms, the student goes on from the teacher's values at this one.

        A fit that chased the errors of all before it would mostly learn noise. Attention sinks, such as a
        decoder's first token, keep their errors, since it takes several blocks to make them all alike.
        """
        stand_in = self._pair.stand_ins[name]
        sink = SINK * torch.cat([stand_in.standardised(one.x)[1].flatten() for _, one in waiting]).median()
        for ours, theirs in waiting:
            target, deviation = stand_in.standardised(theirs.x)
            ideal = (target - stand_in.shift) / stand_in.log_scale.exp()
            ours.x.copy_(torch.where(deviation > sink, ours.x, ideal))

    def _waiting_at(self, name: str) -> list[tuple[_Pass, _Pass]]:
        layers = self._plan[name].readers
        return [
            (ours, theirs)
            for ours, theirs in self._passes
            if ours.name == theirs.name == name and all(layer in ours.inputs for layer in layers)
        ]

    def _wait_in_teacher(self, name: str, _: nn.Module, args: tuple[Tensor]) -> None:
        self._wait(name, self._pair.channels_last(name, args[0]), None)

    def _wait(self, name: str, x: Tensor, mask: Tensor | None) -> None:
        """A norm's first call stands for all."""
        current: Any = getcurrent()
        if name in self._plan and name not in self._done:
            current.name, current.x, current.mask = name, x, mask
            router = self._pair.router
            calls = router.top  # The other passes will put theirs there.
            current.parent.switch()
            router.top = calls


def _keep_input(layer: nn.Module, args: tuple[Tensor]) -> None:
    if isinstance(current := getcurrent(), _Pass):
        current.inputs[layer] = args[0]


def _keep_output(layer: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
    if isinstance(current := getcurrent(), _Pass):
        current.outputs[layer] = output.clone()  # The model may add to it in place.


def _beside(x: Tensor, layer: nn.Module, inputs: Tensor) -> Tensor:
    """A layer's input, with a row for each token of `x`."""
    if isinstance(layer, nn.Embedding):
        return inputs[..., None].expand(*x.shape[:-1], 1)
    return inputs.reshape(*x.shape[:-1], -1)
