"""Statistics that vary with position: take them from the first half of each sequence only.

This is judged at the first norm that sees sequences. Deeper ones hold what the model has worked out, such as
where a sentence ends, and that varies with position in any healthy model.
"""

from typing import NamedTuple

import torch

from tidnorm.diagnostics import thresholds
from tidnorm.diagnostics.causes.lab import Lab, finding, using
from tidnorm.diagnostics.causes.padding import on_real_tokens
from tidnorm.diagnostics.diagnosis import Finding
from tidnorm.diagnostics.statistics import Statistics, average, discrepancy
from tidnorm.diagnostics.visits import Visit, statistics_of

_ENOUGH_TOKENS = 100  # In all batches together. With fewer, noise alone nears the threshold.


class _Reading(NamedTuple):
    whole: Statistics
    early: Statistics | None
    tokens: int


def check_position(lab: Lab) -> Finding:
    def read(visit: Visit) -> _Reading:
        return _Reading(statistics_of(visit.x, visit.real), _early(visit), visit.count)

    readings = lab.collect(on_real_tokens, read)
    key = next((key for key, by_case in readings.items() if any(r.early for r in by_case.values())), None)
    usable = [reading for reading in readings[key].values() if reading.early] if key else []
    if key is None or sum(reading.tokens for reading in usable) < _ENOUGH_TOKENS:
        return finding("position", None, "No norm sees enough sequences.")
    site, _ = key
    # Averaging first cancels the sampling noise and keeps what position does in every batch.
    early, whole = average([r.early for r in usable if r.early]), average([r.whole for r in usable])
    tid = float(discrepancy(early, whole, site.module.eps).max())
    evidence = (
        f"At {site.label}, the first half of each sequence differs from the whole by a TID of {tid:.1%}."
    )
    if tid < thresholds.POSITION_TID:
        return finding("position", False, evidence)

    def recorded(visit: Visit) -> Statistics | None:
        """Later norms keep their statistics: on new batch statistics they would hide the error."""
        reading = readings.get(visit.key, {}).get(visit.case)
        if reading is None:
            return None
        return reading.early if visit.key == key and reading.early else reading.whole

    (effect,) = lab.distances(on_real_tokens, using(recorded))
    evidence += f" Statistics from the first halves move the output by {effect:.1%}."
    return finding("position", effect >= thresholds.COMPOSITION, evidence, effect)


def _early(visit: Visit) -> Statistics | None:
    x, time = visit.x, 1 - visit.sample_axis
    if x.ndim == 2 and not visit.sequence_first:  # Sequences may have been flattened into rows.
        shapes = (tensor.shape[:2] for tensor in visit.case.tensors().values() if tensor.ndim > 1)
        x = next((x.unflatten(0, shape) for shape in shapes if shape.numel() == len(x)), x)
    if x.ndim != 3 or x.shape[time] < 4:
        return None
    real = (
        x.new_ones(x.shape[:2], dtype=torch.bool) if visit.real is None else visit.real.reshape(x.shape[:2])
    )
    return statistics_of(x, real & (2 * real.cumsum(time) <= real.sum(time, keepdim=True) + 1))
