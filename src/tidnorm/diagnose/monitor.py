"""TID during training, added up on the device."""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from tidnorm._core.errors import InputError
from tidnorm._core.internals import StockBatchNorm, table
from tidnorm._core.models import unwrap
from tidnorm._core.tensors import widened
from tidnorm.diagnose.calls import statistics_of
from tidnorm.diagnose.norms import tracks_statistics
from tidnorm.diagnose.statistics import TID, Statistics, discrepancy
from tidnorm.layers import BatchNorm

_BACKLOG = 64  # Calls of a stock norm that are turned into TID at once.

# The running mean and variance before and after a call, the momentum, and biased over unbiased variance.
_Call = tuple[Tensor, Tensor, float, float]


@dataclass(frozen=True)
class Reading:
    """The TID of each layer that trained on batch statistics, averaged over the interval up to `step`."""

    step: int
    layers: dict[str, TID]

    @property
    def mean_tid(self) -> float:
        return fmean(tid.mean_tid for tid in self.layers.values())

    @property
    def var_tid(self) -> float:
        return fmean(tid.var_tid for tid in self.layers.values())


class Monitor:
    """Records the TID of tidnorm's and of stock batch norms while the model trains.

    An interval ends every `every` optimizer steps, at each call of `record`, and on exit. Only reading
    `history` or `latest` waits for the device. Enter it before compiling or capturing a model with
    stock norms, which need hooks; tidnorm's layers need none.
    """

    def __init__(self, model: nn.Module, *, every: int | None = 50) -> None:
        if every is not None and (not isinstance(every, int) or every < 1):
            raise InputError(f"every must be a positive number of optimizer steps or None, not {every!r}.")
        self._model, self._every = unwrap(model), every
        self._meters: dict[str, BatchNorm | _StockMeter] = {}
        self._unread: list[tuple[int, list[str], Tensor]] = []
        self._history: list[Reading] = []
        self._steps = 0
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        for name, module in self._model.named_modules():
            if isinstance(module, BatchNorm):
                module.take_tid()  # Drop what earlier training left there.
                self._meters[name] = module
            elif isinstance(module, StockBatchNorm) and tracks_statistics(module):
                self._meters[name] = _StockMeter(module, self._hooks)
        self._parameters = {id(parameter) for parameter in self._model.parameters()}
        self._hooks.enter_context(register_optimizer_step_post_hook(self._count_step))
        return self

    def __exit__(self, *error: object) -> None:
        self._hooks.close()
        self.record()
        self._meters = {}

    def record(self, step: int | None = None) -> None:
        """End an interval, labelled `step` or else by the optimizer steps so far."""
        if step is not None:
            self._steps = step
        if sums := [meter.take_tid() for meter in self._meters.values()]:
            rows = torch.stack([row.to(sums[0].device) for row in sums])
            self._unread.append((self._steps, list(self._meters), rows))

    @property
    def history(self) -> list[Reading]:
        """A reading for each interval in which some layer trained on batch statistics."""
        for step, names, sums in self._unread:
            rows = zip(names, sums.tolist(), strict=True)
            if layers := {name: TID(mean / n, var / n) for name, (mean, var, n) in rows if n}:
                self._history.append(Reading(step, layers))
        self._unread.clear()
        return list(self._history)

    @property
    def latest(self) -> Reading | None:
        """The last reading. Once the layers are frozen, it is the one from just before."""
        return next(reversed(self.history), None)

    def _count_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if _is_traced():
            return
        groups = optimizer.param_groups
        if any(id(parameter) in self._parameters for group in groups for parameter in group["params"]):
            self._steps += 1
            if self._every and self._steps % self._every == 0:
                self.record()


class _StockMeter:
    """Recovers a stock norm's batch statistics from how its running ones move, at no cost per token."""

    def __init__(self, layer: Any, hooks: ExitStack) -> None:
        self._layer = layer
        self._sums = torch.zeros(3, device=layer.running_mean.device)
        self._before = self._running()
        self._backlog: list[_Call] = []
        hooks.enter_context(layer.register_forward_pre_hook(self._note))
        hooks.enter_context(layer.register_forward_hook(self._measure, with_kwargs=True))

    def take_tid(self) -> Tensor:
        self._clear_backlog()
        sums = self._sums.clone()
        self._sums.zero_()
        return sums

    def _running(self) -> Tensor:
        buffers = table(self._layer, "buffers")  # Attribute access to a buffer is ten times slower.
        return torch.cat((buffers["running_mean"], buffers["running_var"]))

    def _note(self, layer: Any, args: Any) -> None:
        if layer.training:
            self._before = self._running()

    def _measure(self, layer: Any, args: Any, kwargs: Any, output: Any) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        count = x.numel() // layer.num_features
        if not layer.training or count < 2:
            return
        if layer.momentum and self._before.element_size() >= 4 and not isinstance(layer, nn.SyncBatchNorm):
            call = self._before, self._running(), layer.momentum, 1 - 1 / count
        else:  # The movement is too coarse, or its size or count is unknown here.
            call = self._before, torch.cat(statistics_of(_channels_last(layer, x.detach()), None)), 1.0, 1.0
        if _is_traced():  # A replay runs no Python, so nothing can wait in a list.
            self._add([call])
            return
        self._backlog.append(call)
        if len(self._backlog) == _BACKLOG:
            self._clear_backlog()

    def _clear_backlog(self) -> None:
        for _, calls in groupby(self._backlog, key=lambda call: call[2:]):
            self._add(list(calls))
        self._backlog.clear()

    def _add(self, calls: list[_Call]) -> None:
        """The calls share their momentum and their Bessel factor."""
        before = widened(torch.stack([call[0] for call in calls]))
        after = torch.stack([call[1] for call in calls])
        momentum, bessel = calls[0][2:]
        mean, var = (before + (after - before) / momentum).chunk(2, dim=1)
        batch = Statistics(mean, var.clamp(min=0) * bessel)
        tid = discrepancy(batch, Statistics(*before.chunk(2, dim=1)), self._layer.eps)
        rows = torch.cat((tid, torch.ones_like(tid[:, :1])), dim=1)
        total = torch.where(tid.isfinite().all(1, keepdim=True), rows, 0).sum(0)
        if self._sums.device != total.device:  # A trainer may move the model after the monitor has started.
            self._sums = self._sums.to(total.device)
        self._sums.add_(total)


def _channels_last(layer: Any, x: Tensor) -> Tensor:
    """A subclass may take its input with the channels last already."""
    return x.movedim(1, -1) if x.shape[1] == layer.num_features else x


def _is_traced() -> bool:
    """Whether the present call is being compiled or captured, to be replayed later."""
    if torch.compiler.is_compiling():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
