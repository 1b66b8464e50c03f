"""Statistics that vary with position: take them from the first half of each sequence only."""

import torch

from tidnorm.diagnostics import thresholds
from tidnorm.diagnostics.causes.lab import Lab, finding, using
from tidnorm.diagnostics.causes.padding import on_real_tokens
from tidnorm.diagnostics.diagnosis import Finding
from tidnorm.diagnostics.statistics import Statistics, average, discrepancy
from tidnorm.diagnostics.visits import Visit, statistics_of

_ENOUGH_TOKENS = 100  # In all batches together. With fewer, noise alone nears the threshold.


def check_position(lab: Lab) -> Finding:
    def read(visit: Visit) -> tuple[Statistics, Statistics, int] | None:
        early = _early(visit)
        return None if early is None else (early, statistics_of(visit.x, visit.real), visit.count)

    tids = {}
    for (site, _), by_case in lab.collect(on_real_tokens, read).items():
        early, whole, counts = zip(*by_case.values(), strict=True)
        if sum(counts) >= _ENOUGH_TOKENS:
            # Averaging first cancels the sampling noise and keeps what position does in every batch.
            tids[site] = float(discrepancy(average(early), average(whole), site.module.eps).max())
    if not tids:
        return finding("position", None, "No norm sees enough sequences.")
    worst = max(tids, key=tids.__getitem__)
    evidence = (
        f"The first half of each sequence differs from the whole by a TID of up to {tids[worst]:.1%}, "
        f"in {worst.name or 'the norm'}."
    )
    if tids[worst] < thresholds.POSITION_TID:
        return finding("position", False, evidence)
    on_early = using(lambda visit: _early(visit) or statistics_of(visit.x, visit.real))
    (effect,) = lab.distances(on_real_tokens, on_early)
    evidence += f" The statistics of a batch half as long would move the output by {effect:.1%}."
    return finding("position", effect >= thresholds.COMPOSITION, evidence, effect)


def _early(visit: Visit) -> Statistics | None:
    time = 1 - visit.sample_axis
    if visit.x.ndim != 3 or visit.x.shape[time] < 4:
        return None
    real = visit.x.new_ones(visit.x.shape[:2], dtype=torch.bool) if visit.real is None else visit.real
    return statistics_of(visit.x, real & (2 * real.cumsum(time) <= real.sum(time, keepdim=True) + 1))
