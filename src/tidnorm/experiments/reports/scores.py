"""Means over seeds, and the rule for a win, a tie or a loss against LayerNorm."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tidnorm.report.text import MISSING, number

Run = Mapping[str, Any]

TIE_POINTS, TIE_PERPLEXITY = 0.5, 0.01
CLEAR_POINTS, CLEAR_PERPLEXITY, CLEAR_DEVIATIONS = 2.0, 0.1, 2.0
LEAST_USEFUL_BLEU = 5.0
RULE = (
    f"A tie is a difference under the larger of the pooled standard deviation and {TIE_POINTS} points "
    f"({TIE_PERPLEXITY:.0%} for perplexity)."
)


class Estimate(NamedTuple):
    mean: float
    spread: float | None  # The sample standard deviation; None for one value.
    n: int

    @property
    def spread_text(self) -> str:
        decimals = 2 if abs(self.mean) < 10 else 1
        return (
            ""
            if self.spread is None
            else f"± {self.spread:{'.1e' if self.spread > 1e6 else f'.{decimals}f'}}"
        )


def estimate(values: Iterable[float | None]) -> Estimate | None:
    """Of the finite values, if there are any."""
    found = [value for value in values if value is not None and math.isfinite(value)]
    if not found:
        return None
    return Estimate(statistics.fmean(found), statistics.stdev(found) if len(found) > 1 else None, len(found))


def estimate_of(runs: Iterable[Run], key: str) -> Estimate | None:
    return estimate(run.get(key) for run in runs if not diverged(run))


def mean_of(runs: Iterable[Run], key: str) -> float | None:
    found = estimate_of(runs, key)
    return None if found is None else found.mean


def diverged(run: Run) -> bool:
    return bool(run["status"] == "diverged")


class Metric(NamedTuple):
    """What runs are judged by, and the keys that hold it."""

    name: str
    key: str = "score"

    @property
    def lower_is_better(self) -> bool:
        return self.name == "perplexity"

    @property
    def title(self) -> str:
        return self.name[0].upper() + self.name[1:]

    @property
    def valid_key(self) -> str:
        return f"valid_{self.key}"

    @property
    def batch_key(self) -> str:
        return f"{self.key}_batch_stats"

    @property
    def baseline_key(self) -> str:
        return "baseline" if self.key == "score" else f"baseline_{self.key}"

    def gain(self, value: float, reference: float) -> float:
        """How much better `value` is: in points, or for perplexity in percent of the reference."""
        return 100 * (1 - value / reference) if self.lower_is_better else value - reference

    def difference_text(self, value: float | None, reference: float | None) -> str:
        if value is None or reference is None:
            return MISSING
        change = 100 * (value / reference - 1) if self.lower_is_better else value - reference
        return f"{'−' if change < 0 else '+'}{number(abs(change))}{'%' * self.lower_is_better}"

    def compare(self, ours: Estimate, reference: Estimate) -> str:
        """Whether ours is a "win", a "tie" or a "loss"."""
        freedom = ours.n + reference.n - 2
        squares = [math.sqrt(one.n - 1) * (one.spread or 0) for one in (ours, reference)]
        pooled = math.hypot(*squares) / math.sqrt(freedom) if freedom else 0
        floor = TIE_PERPLEXITY * reference.mean if self.lower_is_better else TIE_POINTS
        if abs(ours.mean - reference.mean) < max(pooled, floor):
            return "tie"
        return "win" if self.gain(ours.mean, reference.mean) > 0 else "loss"


def metric_for(runs: Sequence[Run], key: str = "score") -> Metric:
    """The runs' own metric, or perplexity where their BLEU (under `key`) is too low to tell them apart."""
    name = runs[0]["metric"]
    if name == "BLEU" and (mean_of(runs, key) or 0) < LEAST_USEFUL_BLEU:
        return Metric("perplexity", "perplexity")
    return Metric(name)


def is_informative(runs: Sequence[Run], metric: Metric) -> bool:
    """Whether the runs clearly beat the trivial baseline. If not, equalling them shows nothing."""
    score, baseline = estimate_of(runs, metric.key), mean_of(runs, metric.baseline_key)
    if score is None or baseline is None:
        return score is not None
    floor = CLEAR_PERPLEXITY * baseline if metric.lower_is_better else CLEAR_POINTS
    margin = max(floor, CLEAR_DEVIATIONS * (score.spread or 0))
    return metric.gain(score.mean, baseline) > 0 and abs(score.mean - baseline) > margin


def verdict(runs: Sequence[Run], reference: Sequence[Run], metric: Metric) -> str:
    """A "win", "tie", "loss" or "uninformative". To diverge more often than the reference is to lose."""
    ours, theirs = estimate_of(runs, metric.key), estimate_of(reference, metric.key)
    if theirs is None or not is_informative(reference, metric):
        return "uninformative"
    if ours is None or ours.n / len(runs) < theirs.n / len(reference):
        return "loss"
    return metric.compare(ours, theirs)
