"""Batches too small: how much of the gap is sampling noise, and how TID falls as batches grow."""

from statistics import fmean, median
from typing import NamedTuple

from tidnorm.diagnose import thresholds
from tidnorm.diagnose.calls import NormCall
from tidnorm.diagnose.causes.ablation import Ablation, Key, finding
from tidnorm.diagnose.causes.scatter import Scatter, in_parts, split_statistics
from tidnorm.diagnose.diagnosis import BatchSize, Finding
from tidnorm.diagnose.statistics import Statistics, average, discrepancy


def check_batch_size(ablation: Ablation, scatter: Scatter) -> Finding:
    noise = scatter.total if scatter.noise is None else scatter.noise
    if noise is None:
        return finding("small_batch", None, "It takes two batches, or two samples in one.")
    tids = {key: float(scatter.noise_tid(key)[0]) for key in scatter.records}
    worst = max(tids, key=tids.__getitem__)
    records = scatter.records[worst].values()
    samples, count = median(record.samples for record in records), fmean(record.count for record in records)
    limit = thresholds.SMALL_BATCH_TID / (2 if samples <= thresholds.FEW_SAMPLES else 1)
    found = (
        (tids[worst] >= limit and ablation.matters(noise, thresholds.NOISE))
        or min(noise, ablation.gap) >= thresholds.SMALL_BATCH_GAP
        or (ablation.costly and ablation.matters(noise, thresholds.NOISE) and 2 * noise**2 >= ablation.gap**2)
    )
    return finding(
        "small_batch",
        found,
        f"Sampling noise alone moves the output by {noise:.1%}. It gives {worst[0].label} "
        f"a mean TID of {tids[worst]:.1%}; {count:,.0f} independent tokens would give {count**-0.5:.1%}.",
        noise,
    )


class _Pieces(NamedTuple):
    """One batch at one norm, split into parts."""

    statistics: Statistics
    tokens_each: float
    samples: float


def tid_by_batch_size(ablation: Ablation) -> list[BatchSize]:
    """In the layer with the highest mean TID.

    Smaller batches are run as such. Larger ones are pooled from the statistics of those given.
    """
    whole = _pieces(ablation, 1)
    key = max(whole, key=lambda key: _point(key, whole[key]).mean_tid)
    samples = _point(key, whole[key]).samples
    smaller = (_pieces(ablation, parts).get(key) for parts in (8, 4, 2) if parts <= samples)
    points = [_point(key, batches) for batches in smaller if batches]
    return points + [_point(key, whole[key], pooled) for pooled in (1, 2, 4) if pooled <= len(whole[key])]


def _pieces(ablation: Ablation, parts: int) -> dict[Key, list[_Pieces]]:
    def read(call: NormCall) -> _Pieces:
        statistics = split_statistics(call, call.mask, parts)
        made = len(statistics.mean)
        return _Pieces(statistics, call.count / made, call.x.shape[call.sample_axis] / made)

    return {key: list(by_case.values()) for key, by_case in ablation.collect(in_parts(parts), read).items()}


def _point(key: Key, batches: list[_Pieces], pooled: int = 1) -> BatchSize:
    norm, _ = key
    groups = [batches[start : start + pooled] for start in range(0, len(batches) - pooled + 1, pooled)]
    averages = (average([pieces.statistics for pieces in group]) for group in groups)
    return BatchSize(
        layer=norm.name,
        samples=pooled * fmean(pieces.samples for pieces in batches),
        mean_tid=fmean(
            float(discrepancy(one, norm.running, norm.module.eps)[:, 0].mean()) for one in averages
        ),
        floor=fmean(sum(pieces.tokens_each for pieces in group) ** -0.5 for group in groups),
    )
