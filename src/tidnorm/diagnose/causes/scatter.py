"""How far batch statistics scatter around their average, and how much of that is sampling noise."""

import math
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from tidnorm.diagnose.calls import Intervention, NormCall, statistics_of
from tidnorm.diagnose.cases import Case
from tidnorm.diagnose.causes.ablation import Ablation, Key, fixed, using
from tidnorm.diagnose.statistics import Statistics, average, discrepancy, stack


@dataclass(frozen=True)
class Record:
    """One call of one norm on one batch."""

    statistics: Statistics
    count: int
    samples: int
    length: float | None  # Real tokens per sample, if the norm's input has a time axis.
    noise: Tensor | None  # Both TIDs between the batch and its halves, if it can be halved.


@dataclass(frozen=True)
class Scatter:
    intervention: Intervention
    records: dict[Key, dict[Case, Record]]
    settled: dict[Key, Statistics]  # Averaged over the batches.
    total: float | None  # The gap that would remain with `settled` as running statistics. Needs two batches.
    noise: float | None  # The gap from sampling alone. Needs two samples in a batch.

    def total_tid(self, key: Key) -> Tensor:
        """Like `total`, in one layer's mean TID and variance TID. With one batch it is zero."""
        batches = stack([record.statistics for record in self.records[key].values()])
        count = len(batches.mean)
        tid = discrepancy(batches, self.settled[key], key[0].module.eps).mean(0)
        return tid * math.sqrt(count / max(1, count - 1))

    def noise_tid(self, key: Key) -> Tensor:
        """Like `noise`. With one sample in a batch, all that tells two batches apart is the sample."""
        tids = [record.noise for record in self.records[key].values() if record.noise is not None]
        return torch.stack(tids).mean(0) if tids and self.noise is not None else self.total_tid(key)


def measure_scatter(ablation: Ablation, skip_padding: bool) -> Scatter:
    """Halving a batch doubles the sampling variance and keeps its make-up. The halves' outputs therefore
    differ from the whole batch's by just the whole batch's own sampling noise."""

    def whole(call: NormCall) -> Statistics:
        return statistics_of(call.x, call.real) if skip_padding else call.statistics

    def halved(call: NormCall) -> Statistics:
        return split_statistics(call, call.real if skip_padding else call.mask, 2)

    def record(call: NormCall) -> Record:
        statistics, samples = whole(call), call.x.shape[call.sample_axis]
        pair = halves.get(call.key, {}).get(call.case) if samples > 1 else None
        noise = None if pair is None else discrepancy(pair, statistics, call.norm.module.eps).mean(0)
        tokens = call.count if call.real is None else int(call.real.sum())
        return Record(statistics, call.count, samples, tokens / samples if call.x.ndim > 2 else None, noise)

    intervention, halves = using(whole), ablation.collect(in_parts(2, skip_padding), halved)
    records = ablation.collect(intervention, record)
    settled = {key: average([r.statistics for r in by_case.values()]) for key, by_case in records.items()}
    total, noise = ablation.distances(intervention, fixed(settled), in_parts(2, skip_padding))
    batches = len(ablation.cases)
    splittable = fmean(r.samples > 1 for by_case in records.values() for r in by_case.values())
    return Scatter(
        intervention,
        records,
        settled,
        # Each batch has drawn the average toward itself.
        total * math.sqrt(batches / (batches - 1)) if batches > 1 else None,
        noise if splittable > 0.5 else None,
    )


def split_statistics(call: NormCall, mask: Tensor | None, parts: int) -> Statistics:
    """The statistics of each of up to `parts` runs of samples, stacked."""
    axis = call.sample_axis
    parts = min(parts, call.x.shape[axis])
    masks = [None] * parts if mask is None else mask.tensor_split(parts, axis)
    return stack(
        [
            statistics_of(x, real) if real is None or real.any() else call.statistics
            for x, real in zip(call.x.tensor_split(parts, axis), masks, strict=True)
        ]
    )


def in_parts(parts: int, skip_padding: bool = False) -> Intervention:
    """The intervention under which the model behaves as if the batch were fed in that many pieces."""

    def per_sample(call: NormCall) -> Statistics:
        mean, var = split_statistics(call, call.real if skip_padding else call.mask, parts)
        pieces = torch.arange(call.x.shape[call.sample_axis]).tensor_split(len(mean))
        owner = torch.cat([torch.full_like(piece, index) for index, piece in enumerate(pieces)])
        shape = [1] * (call.x.ndim - 1) + [mean.shape[1]]
        shape[call.sample_axis] = len(owner)
        return Statistics(mean[owner].view(shape), var[owner].view(shape))

    return using(per_sample)
