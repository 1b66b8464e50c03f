"""What every experiment works with: a sample of the batches, and ways to compare rules on it."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tidnorm.diagnostics import thresholds
from tidnorm.diagnostics.cases import Case
from tidnorm.diagnostics.diagnosis import Finding
from tidnorm.diagnostics.outputs import Distance, Output, Outputs
from tidnorm.diagnostics.probe import Probe
from tidnorm.diagnostics.sites import Site
from tidnorm.diagnostics.statistics import Statistics
from tidnorm.diagnostics.visits import Mode, Rule, Visit

T = TypeVar("T")
Key = tuple[Site, int]

_TITLES = {
    "padding": "Padding is counted in the statistics",
    "length": "The statistics vary with sequence length",
    "position": "The statistics vary with position",
    "order": "The batches are not random samples",
    "small_batch": "The batches are too small",
    "stale": "The running statistics are stale",
    "shift": "The data is unlike the training data",
    "shared": "One norm serves several depths",
    "leak": "Future tokens leak through the batch statistics",
}


@dataclass(frozen=True)
class Lab:
    probe: Probe
    outputs: Outputs
    cases: Sequence[Case]
    sites: Sequence[Site]  # The live norms, in the order of their first call.
    gap: float
    costly: bool

    def output(self, case: Case, rule: Rule) -> Output:
        return self.outputs.read(self.probe.run(case, rule), case)

    def distances(self, reference: Rule, *rules: Rule) -> list[float]:
        """How far each rule moves the output from the reference's. Outputs are too large to keep."""
        distances = [Distance() for _ in rules]
        for case in self.cases:
            expected = self.output(case, reference)
            for distance, rule in zip(distances, rules, strict=True):
                distance.add(expected, self.output(case, rule))
        return [distance.value for distance in distances]

    def collect(self, rule: Rule, read: Callable[[Visit], T | None]) -> dict[Key, dict[Case, T]]:
        """What `read` makes of each call of each norm that has a TID."""
        readings: defaultdict[Key, dict[Case, T]] = defaultdict(dict)

        def observe(visit: Visit) -> None:
            if visit.site.has_tid and visit.count and (reading := read(visit)) is not None:
                readings[visit.key][visit.case] = reading

        for case in self.cases:
            self.probe.run(case, rule, observe)
        return dict(readings)

    def matters(self, effect: float, threshold: float) -> bool:
        """Whether a part of the gap is large enough to name. Renormalising layers keep it out of the gap."""
        return min(effect, self.gap) >= (thresholds.EFFECT_WHEN_COSTLY if self.costly else threshold)


def using(statistics: Callable[[Visit], Statistics | None]) -> Rule:
    """The rule that normalises by these statistics, and by the running ones where there are none."""

    def rule(visit: Visit) -> Mode | Statistics:
        chosen = statistics(visit) if visit.site.has_tid and visit.count else None
        return Mode.EVAL if chosen is None else chosen

    return rule


def fixed(statistics: Mapping[Key, Statistics]) -> Rule:
    return using(lambda visit: statistics.get(visit.key))


# Plain BN in every layer. Unlike `as_in_training`, it never renormalises.
on_batch = using(lambda visit: visit.statistics)


def beyond(total: float, part: float) -> float:
    """What is left of a distance without an independent part of it."""
    return math.sqrt(max(0.0, total**2 - part**2))


def finding(name: str, found: bool | None, evidence: str, effect: float | None = None) -> Finding:
    return Finding(name=name, title=_TITLES[name], found=found, effect=effect, evidence=evidence)
