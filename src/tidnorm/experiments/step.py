"""One optimizer step. It reads its batch and its rate on the device, so a GPU replays it as one graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from tidnorm._core.errors import InputError
from tidnorm._core.models import device_of
from tidnorm.experiments.examples import Batch, Examples
from tidnorm.experiments.schedule import bucket, learning_rates, training_rows
from tidnorm.experiments.tasks.base import Task, label_count
from tidnorm.layers import BatchNorm, RegularizedBatchNorm, penalty

Shape = tuple[int, ...]  # The rows of a batch, then the length of each of its sequences.


class _Loss(nn.Module):
    """A task may use parts of its model, but autocast and DistributedDataParallel wrap one forward pass."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.task.loss(self.model, batch, self.task.settings.label_smoothing)


class Step:
    """Call it with 0, 1, 2, ... inside `running()`. Several processes each take a share of every batch."""

    def __init__(self, model: nn.Module, task: Task, examples: Examples, accelerator: Accelerator) -> None:
        settings, device = task.settings, device_of(model)
        self._task, self._examples, self._accelerator, self._device = task, examples, accelerator, device
        steps = settings.total_steps
        on_gpu, alone = device.type == "cuda", accelerator.num_processes == 1

        plan = list(islice(training_rows(examples, settings), steps))
        if (smallest := min(map(len, plan))) < accelerator.num_processes:
            raise InputError(
                f"A batch of {smallest} cannot be shared by {accelerator.num_processes} processes. "
                "Raise batch_size and batch_tokens, or start fewer."
            )
        self._shapes = [(len(rows), *self._padded(examples.longest(rows))) for rows in plan]
        self._rows = torch.from_numpy(np.concatenate(plan)).to(device)
        self._rates = learning_rates(settings, steps).to(device)
        self._index, self._first_row = torch.zeros(2, 1, dtype=torch.long, device=device)
        self._rate = torch.zeros((), device=device)
        self._totals = torch.zeros(2, dtype=torch.float64, device=device)

        for layer in model.modules():
            if isinstance(layer, BatchNorm):
                layer.sync = not alone
        has_penalty = any(isinstance(layer, RegularizedBatchNorm) for layer in model.modules())
        self._penalized = model if has_penalty else None
        self._parameters = list(model.parameters())
        matrices = [parameter for parameter in self._parameters if parameter.dim() > 1]
        vectors = [parameter for parameter in self._parameters if parameter.dim() < 2]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(
            groups, betas=(0.9, 0.98), weight_decay=settings.weight_decay, fused=True
        )
        self._loss, self._optimizer = accelerator.prepare(_Loss(model, task), optimizer)

        self._graphed = on_gpu and alone and settings.cuda_graphs and accelerator.scaler is None
        self._seen: set[Shape] = set()
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}

    @contextmanager
    def running(self, first: int) -> Iterator[None]:
        self._index.fill_(first)
        self._first_row.fill_(sum(shape[0] for shape in self._shapes[:first]))
        self._configure(lr=self._rate)
        if not self._graphed:
            yield
            return
        # Graphs cannot be captured on the default stream, and autograd wants one stream throughout.
        stream = _side_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()
            self._graphs.clear()  # Not left to the garbage collector, which could run during a capture.
            torch.cuda.empty_cache()

    def __call__(self, index: int) -> None:
        shape = self._shapes[index]
        # A shape's first batch runs eagerly, which compiles its kernels and creates the optimizer's state.
        if not self._graphed or shape not in self._seen:
            self._seen.add(shape)
            self._update(shape)
            return
        if shape not in self._graphs:
            self._graphs[shape] = self._capture(shape)
        self._graphs[shape].replay()

    def take_loss(self) -> float:
        """The mean cross-entropy since the last call. It waits for the device."""
        loss, count = self._summed(self._totals).tolist()
        self._totals.zero_()
        return loss / count

    def state_dict(self) -> dict[str, Any]:
        scaler = self._accelerator.scaler
        return {"optimizer": self._optimizer.state_dict(), "scaler": scaler and scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        if scaler := self._accelerator.scaler:
            scaler.load_state_dict(state["scaler"])

    def _update(self, shape: Shape) -> None:
        size, *lengths = shape
        accelerator, processes = self._accelerator, self._accelerator.num_processes
        share = torch.arange(accelerator.process_index, size, processes, device=self._device)
        batch = self._task.augment(self._examples.take(self._rows[self._first_row + share], lengths))
        self._rate.copy_(self._rates[self._index].squeeze(0))
        self._index += 1
        self._first_row += size

        smoothed, plain = self._loss(batch)
        count = label_count(batch)
        self._totals += torch.stack([plain, count])
        # The gradients are averaged over the processes, whose counts differ.
        loss = smoothed / (count if processes == 1 else self._summed(count) / processes)
        if self._penalized is not None:
            loss = loss + penalty(self._penalized)
        accelerator.backward(loss)
        if clip := self._task.settings.clip:
            accelerator.clip_grad_norm_(self._parameters, clip)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _capture(self, shape: Shape) -> torch.cuda.CUDAGraph:
        # Nothing that a step allocates is read after it, so the graphs can share their memory.
        pool = next((graph.pool() for graph in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        self._configure(capturable=True)  # The fused update is the same, but warns if this is on otherwise.
        graph.capture_begin(pool=pool)
        try:
            self._update(shape)
        finally:
            graph.capture_end()
        self._configure(capturable=False)
        return graph

    def _configure(self, **options: object) -> None:
        for group in self._optimizer.param_groups:
            group.update(options)

    def _padded(self, lengths: list[int]) -> list[int]:
        return [bucket(max(lengths))] * len(lengths) if self._device.type == "cuda" else lengths

    def _summed(self, tensor: Tensor) -> Tensor:
        return self._accelerator.reduce(tensor, "sum")


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
