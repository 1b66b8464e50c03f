"""The training loop of every task."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from tidnorm._core.isolation import isolated
from tidnorm._core.models import device_of
from tidnorm.diagnose.monitor import Monitor
from tidnorm.experiments.checkpoint import read_checkpoint, write_checkpoint
from tidnorm.experiments.examples import Examples
from tidnorm.experiments.measures import discrepancies
from tidnorm.experiments.processes import on_main
from tidnorm.experiments.schedule import batches_of, sample_in_bulk
from tidnorm.experiments.step import Step
from tidnorm.experiments.tasks.base import Task
from tidnorm.layers import BalancedBatchNorm

_CURVES = ("step", "train_loss", "valid_loss", "mean_tid", "var_tid")
_CURVE_POINTS = 20
# Checkpoints are averaged over the last tenth of a run, when balanced BN is already frozen.
_AVERAGED_SHARE = 0.1


@dataclass
class Record:
    """What a run has seen so far. It is part of a checkpoint."""

    step: int = 0
    seconds: float = 0.0
    diverged: bool = False
    curves: dict[str, list[float | None]] = field(default_factory=lambda: {name: [] for name in _CURVES})
    frozen_at: int | None = None
    before_freeze: dict[str, Any] | None = None
    weight_sums: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Training:
    """Trains `model` in place. `identity` tells this run's checkpoint in `folder` from any other."""

    model: nn.Module
    task: Task
    train: Examples
    valid: Examples
    accelerator: Accelerator
    folder: Path | None
    identity: str

    @property
    def steps(self) -> int:
        return self.task.settings.total_steps

    def run(self, on_step: Callable[[int], None]) -> Record:
        model, settings, device = self.model, self.task.settings, device_of(self.model)
        step = Step(model, self.task, self.train, self.accelerator)
        record = self._resume(step)
        valid_batches = list(batches_of(self.valid, sample_in_bulk(self.valid, settings, device), device))
        stops = {math.ceil(self.steps * point / _CURVE_POINTS) for point in range(1, _CURVE_POINTS + 1)}
        averaged, freeze = self._averaged_steps(), self._freeze_step()
        first = record.step
        counted = saved = time.perf_counter()

        model.train()
        with step.running(first), Monitor(model, every=None) as monitor:
            for index in range(first, self.steps):
                if index == 0 or index in stops:
                    self._reseed(index)
                if index + 1 == freeze:
                    record.frozen_at = freeze
                    record.before_freeze = discrepancies(model, self.train, settings)
                step(index)
                record.step = index + 1
                on_step(record.step)
                if index == first:  # Kernels compile in the first step, which says nothing about the norm.
                    counted = time.perf_counter()
                if record.step in averaged:
                    _add_weights(record.weight_sums, model)
                if record.step not in stops:
                    continue

                loss = step.take_loss()
                with isolated(model):
                    valid_loss = self.task.mean_loss(model, valid_batches)
                _extend_curves(record, loss, valid_loss, monitor)
                now = time.perf_counter()
                record.seconds, counted = record.seconds + now - counted, now
                record.diverged = not math.isfinite(loss)
                if record.diverged:
                    return record
                if now - saved >= settings.checkpoint_seconds:
                    self._save(step, record)
                    saved = time.perf_counter()
        means = {name: total / len(averaged) for name, total in record.weight_sums.items()}
        model.load_state_dict(model.state_dict() | means)
        return record

    def _reseed(self, index: int) -> None:
        """A checkpoint is only written where this happens, so it needs no random state."""
        entropy = self.task.settings.seed, self.accelerator.process_index, index
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _averaged_steps(self) -> set[int]:
        count = self.task.settings.average
        spacing = self.steps * _AVERAGED_SHARE / count
        return {self.steps - int(back * spacing) for back in range(count)} if count > 1 else set()

    def _freeze_step(self) -> int | None:
        """The last step on batch statistics, if the run goes beyond it."""
        layers = (layer for layer in self.model.modules() if isinstance(layer, BalancedBatchNorm))
        last = next((layer.freeze_after for layer in layers), None)
        return last if last is not None and last < self.steps else None

    def _save(self, step: Step, record: Record) -> None:
        if self.folder is not None and self.accelerator.is_main_process:
            state = {"model": self.model.state_dict(), "step": step.state_dict(), "record": vars(record)}
            write_checkpoint(self.folder, self.identity, state)

    def _resume(self, step: Step) -> Record:
        if self.folder is None:
            return Record()
        state = on_main(self.accelerator, partial(read_checkpoint, self.folder, self.identity))
        if state is None:
            return Record()
        self.model.load_state_dict(state["model"])
        step.load_state_dict(state["step"])
        return Record(**state["record"])


def _add_weights(sums: dict[str, Tensor], model: nn.Module) -> None:
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            sums[name] = tensor + sums[name].to(tensor.device) if name in sums else tensor.clone()


def _extend_curves(record: Record, train_loss: float, valid_loss: float, monitor: Monitor) -> None:
    monitor.record(record.step)
    point = {"step": record.step, "train_loss": train_loss, "valid_loss": valid_loss}
    if (reading := monitor.latest) and reading.step == record.step:
        point |= {"mean_tid": reading.mean_tid, "var_tid": reading.var_tid}
    for name, curve in record.curves.items():
        curve.append(point.get(name))
