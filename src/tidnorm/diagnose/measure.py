"""The two passes over all batches that give TID, the gap and both losses."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, stdev

import torch
from torch import Tensor

from tidnorm._core.batches import Reservoir
from tidnorm._core.errors import InputError
from tidnorm.diagnose import thresholds
from tidnorm.diagnose.calls import NormCall, as_in_eval, as_in_training
from tidnorm.diagnose.cases import LAYER_MASK, SAMPLE_SIZE, Case
from tidnorm.diagnose.norms import NormLayer
from tidnorm.diagnose.outputs import Distance, LossFn, Outputs, loss_of
from tidnorm.diagnose.probe import Observer, Probe
from tidnorm.diagnose.statistics import TID, Statistics, discrepancy, stack

_BACKLOG = 64  # Calls of a layer that are turned into TID at once.


class Measurement:
    """Streams the batches once. Only a random sample of them is kept."""

    def __init__(self, probe: Probe, outputs: Outputs, loss_fn: LossFn | None) -> None:
        self._probe, self._outputs, self._loss_fn = probe, outputs, loss_fn
        self.gap = Distance()
        self.losses: list[tuple[float, float]] = []  # In eval mode, and on batch statistics.
        self.sample = Reservoir[Case](SAMPLE_SIZE)
        self.skipped = 0
        self.calls: dict[NormLayer, int] = {}  # In the order of the first call.
        self._backlog: defaultdict[NormLayer, list[Statistics]] = defaultdict(list)
        self._tid_sums: defaultdict[NormLayer, Tensor] = defaultdict(
            lambda: torch.zeros(2, dtype=torch.float64)
        )

    def run(self, cases: Iterable[Case], observe: Observer | None) -> None:
        for case in cases:
            self._add(case, observe)
        if not self.sample.seen:
            raise InputError(
                "Every batch gives some norm fewer than two values per channel, too few for statistics. "
                "Pass batches of the size used in training."
                if self.skipped
                else "There are no batches to diagnose. A generator that has been used is empty."
            )

    def tid(self, norm: NormLayer) -> TID | None:
        if not (norm.has_tid and norm in self.calls):
            return None
        self._clear_backlog(norm)
        return TID(*(self._tid_sums[norm] / self.calls[norm]).tolist())

    @property
    def costly(self) -> bool:
        """Whether the loss is clearly worse in eval mode."""
        excess = [evaluated - trained for evaluated, trained in self.losses]
        if len(excess) < 2 or not all(map(math.isfinite, excess)):
            return False
        margin = thresholds.LOSS * abs(fmean(trained for _, trained in self.losses))
        return fmean(excess) > max(margin, 2 * stdev(excess) / math.sqrt(len(excess)))

    def _add(self, case: Case, observe: Observer | None) -> None:
        seen: list[tuple[NormLayer, Statistics | None, int]] = []

        def note(call: NormCall) -> None:
            norm, mask = call.norm, call.real if call.mask is None else call.mask
            if mask is not None and mask.ndim == 2:
                case.masks[LAYER_MASK] = mask.T if call.sample_axis else mask
            seen.append((norm, call.statistics if norm.has_tid and call.count else None, call.count))
            if observe is not None:
                observe(call)

        trained = self._probe.run(case, as_in_training, note)
        empty = bool(seen) and not any(count for _, _, count in seen)
        if empty or any(norm.stock and count == 1 for norm, _, count in seen):
            self.skipped += 1  # Training could not have used it either.
            return
        for norm, statistics, count in seen:
            if count:
                self.calls[norm] = self.calls.get(norm, 0) + 1
            if statistics is not None:
                self._backlog[norm].append(statistics)
                if len(self._backlog[norm]) == _BACKLOG:
                    self._clear_backlog(norm)
        live = any(norm.live for norm, _, _ in seen)
        evaluated = self._probe.run(case, as_in_eval) if live else trained
        if live:
            self.gap.add(self._outputs.read(trained, case), self._outputs.read(evaluated, case))
        losses = loss_of(evaluated, case, self._loss_fn), loss_of(trained, case, self._loss_fn)
        if losses[0] is not None and losses[1] is not None:
            self.losses.append((losses[0], losses[1]))
        self.sample.offer(case)

    def _clear_backlog(self, norm: NormLayer) -> None:
        if backlog := self._backlog.pop(norm, None):
            self._tid_sums[norm] += discrepancy(stack(backlog), norm.running, norm.module.eps).sum(0).cpu()
