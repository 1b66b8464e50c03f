"""What every experiment works with: a sample of the batches, and ways to compare interventions on it."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tidnorm.diagnose import thresholds
from tidnorm.diagnose.calls import Intervention, Mode, NormCall
from tidnorm.diagnose.cases import Case
from tidnorm.diagnose.diagnosis import Finding
from tidnorm.diagnose.norms import NormLayer
from tidnorm.diagnose.outputs import Distance, Output, Outputs
from tidnorm.diagnose.probe import Probe
from tidnorm.diagnose.statistics import Statistics

T = TypeVar("T")
Key = tuple[NormLayer, int]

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
class Ablation:
    probe: Probe
    outputs: Outputs
    cases: Sequence[Case]
    norms: Sequence[NormLayer]  # The live norms, in the order of their first call.
    gap: float
    costly: bool

    def output(self, case: Case, intervention: Intervention) -> Output:
        return self.outputs.read(self.probe.run(case, intervention), case)

    def distances(self, reference: Intervention, *interventions: Intervention) -> list[float]:
        """How far each intervention moves the output from the reference's. Outputs are too large to keep."""
        distances = [Distance() for _ in interventions]
        for case in self.cases:
            expected = self.output(case, reference)
            for distance, intervention in zip(distances, interventions, strict=True):
                distance.add(expected, self.output(case, intervention))
        return [distance.value for distance in distances]

    def collect(
        self, intervention: Intervention, read: Callable[[NormCall], T | None]
    ) -> dict[Key, dict[Case, T]]:
        """What `read` makes of each call of each norm that has a TID."""
        readings: defaultdict[Key, dict[Case, T]] = defaultdict(dict)

        def observe(call: NormCall) -> None:
            if call.norm.has_tid and call.count and (reading := read(call)) is not None:
                readings[call.key][call.case] = reading

        for case in self.cases:
            self.probe.run(case, intervention, observe)
        return dict(readings)

    def matters(self, effect: float, threshold: float) -> bool:
        """Whether a part of the gap is large enough to name. Renormalising layers keep it out of the gap."""
        return min(effect, self.gap) >= (thresholds.EFFECT_WHEN_COSTLY if self.costly else threshold)


def using(statistics: Callable[[NormCall], Statistics | None]) -> Intervention:
    """The intervention that normalises by these statistics, and by the running ones where there are none."""

    def intervention(call: NormCall) -> Mode | Statistics:
        chosen = statistics(call) if call.norm.has_tid and call.count else None
        return Mode.EVAL if chosen is None else chosen

    return intervention


def fixed(statistics: Mapping[Key, Statistics]) -> Intervention:
    return using(lambda call: statistics.get(call.key))


# Plain BN in every layer. Unlike `as_in_training`, it never renormalises.
on_batch = using(lambda call: call.statistics)


def beyond(total: float, part: float) -> float:
    """What is left of a distance without an independent part of it."""
    return math.sqrt(max(0.0, total**2 - part**2))


def finding(name: str, found: bool | None, evidence: str, effect: float | None = None) -> Finding:
    return Finding(name=name, title=_TITLES[name], found=found, effect=effect, evidence=evidence)
