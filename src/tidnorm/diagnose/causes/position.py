"""Statistics that vary with position: take them from the first half of each sequence only.

This is judged at the first norm that sees sequences. Deeper ones hold what the model has worked out, such as
where a sentence ends, and that varies with position in any healthy model.
"""

from typing import NamedTuple

import torch

from tidnorm.diagnose import thresholds
from tidnorm.diagnose.calls import NormCall, statistics_of
from tidnorm.diagnose.causes.ablation import Ablation, finding, using
from tidnorm.diagnose.causes.padding import on_real_tokens
from tidnorm.diagnose.diagnosis import Finding
from tidnorm.diagnose.statistics import Statistics, average, discrepancy

_ENOUGH_TOKENS = 100  # In all batches together. With fewer, noise alone nears the threshold.


class _Reading(NamedTuple):
    whole: Statistics
    early: Statistics | None
    tokens: int


def check_position(ablation: Ablation) -> Finding:
    def read(call: NormCall) -> _Reading:
        return _Reading(statistics_of(call.x, call.real), _early(call), call.count)

    readings = ablation.collect(on_real_tokens, read)
    key = next((key for key, by_case in readings.items() if any(r.early for r in by_case.values())), None)
    usable = [reading for reading in readings[key].values() if reading.early] if key else []
    if key is None or sum(reading.tokens for reading in usable) < _ENOUGH_TOKENS:
        return finding("position", None, "No norm sees enough sequences.")
    norm, _ = key
    # Averaging first cancels the sampling noise and keeps what position does in every batch.
    early, whole = average([r.early for r in usable if r.early]), average([r.whole for r in usable])
    tid = float(discrepancy(early, whole, norm.module.eps).max())
    evidence = (
        f"At {norm.label}, the first half of each sequence differs from the whole by a TID of {tid:.1%}."
    )
    if tid < thresholds.POSITION_TID:
        return finding("position", False, evidence)

    def recorded(call: NormCall) -> Statistics | None:
        """Later norms keep their statistics: on new batch statistics they would hide the error."""
        reading = readings.get(call.key, {}).get(call.case)
        if reading is None:
            return None
        return reading.early if call.key == key and reading.early else reading.whole

    (effect,) = ablation.distances(on_real_tokens, using(recorded))
    evidence += f" Statistics from the first halves move the output by {effect:.1%}."
    return finding("position", effect >= thresholds.COMPOSITION, evidence, effect)


def _early(call: NormCall) -> Statistics | None:
    x, time = call.x, 1 - call.sample_axis
    if x.ndim == 2 and not call.sequence_first:  # Sequences may have been flattened into rows.
        shapes = (tensor.shape[:2] for tensor in call.case.inputs.tensors().values() if tensor.ndim > 1)
        x = next((x.unflatten(0, shape) for shape in shapes if shape.numel() == len(x)), x)
    if x.ndim != 3 or x.shape[time] < 4:
        return None
    real = x.new_ones(x.shape[:2], dtype=torch.bool) if call.real is None else call.real.reshape(x.shape[:2])
    return statistics_of(x, real & (2 * real.cumsum(time) <= real.sum(time, keepdim=True) + 1))
