"""Running statistics that do not fit the data: because they are stale, or because the data is other data."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tidnorm._core.batches import Reservoir
from tidnorm._core.errors import InputError
from tidnorm.diagnose import thresholds
from tidnorm.diagnose.cases import SAMPLE_SIZE, Case
from tidnorm.diagnose.causes.ablation import Ablation, Key, finding, fixed
from tidnorm.diagnose.causes.input_search import InputSearch
from tidnorm.diagnose.causes.scatter import Scatter, measure_scatter
from tidnorm.diagnose.diagnosis import Finding
from tidnorm.diagnose.norms import NormLayer
from tidnorm.diagnose.statistics import Statistics, average, discrepancy

_MAYBE_STALE = "The running statistics may be stale"
_MAYBE_SHIFT = "The data may be unlike the training data"


class _Verdict(NamedTuple):
    stale: bool
    shift: bool
    reason: str


def check_drift(ablation: Ablation, scatter: Scatter, train_cases: Iterable[Case] | None) -> list[Finding]:
    effect, drifted = _distance(ablation, scatter, _running(scatter))
    evidence = f"Re-estimating the running statistics on these batches moves the eval output by {effect:.1%}."
    if not drifted:
        evidence += " That is small, or within what their scatter explains."
        return [finding(name, False, evidence, effect) for name in ("stale", "shift")]
    if train_cases is None:
        stale, shift, reason = _judge(ablation, scatter)
    else:
        stale, shift, reason = _compare_with_training(ablation, scatter, train_cases)
    findings = [
        finding(name, found, f"{evidence} {reason}" if found else reason, effect if found else None)
        for name, found in (("stale", stale), ("shift", shift))
    ]
    if stale and shift and train_cases is None:
        return [
            replace(findings[0], title=_MAYBE_STALE),
            replace(findings[1], title=_MAYBE_SHIFT, evidence=reason),
        ]
    return findings


def check_sharing(ablation: Ablation, scatter: Scatter) -> list[Finding]:
    shared = [norm for norm, turn in scatter.settled if turn == 1]
    if not shared:
        return []
    pooled = {
        (norm, turn): average([value for (other, _), value in scatter.settled.items() if other is norm])
        for norm, turn in scatter.settled
    }
    (effect,) = ablation.distances(fixed(scatter.settled), fixed(pooled))
    evidence = (
        f"A pass calls {shared[0].label} more than once. Separate running statistics for each call "
        f"would move the eval output by {effect:.1%}."
    )
    return [finding("shared", ablation.matters(effect, thresholds.COMPOSITION), evidence, effect)]


def _re_estimated(scatter: Scatter) -> dict[Key, Statistics]:
    """What each layer's own running averages would settle on. Stock layers apply Bessel's correction."""
    seen: dict[NormLayer, list[Statistics]] = {}
    for (norm, _), by_case in scatter.records.items():
        for record in by_case.values():
            bessel = record.count / max(1, record.count - 1) if norm.stock else 1
            seen.setdefault(norm, []).append(
                Statistics(record.statistics.mean, record.statistics.var * bessel)
            )
    return {key: average(seen[key[0]]) for key in scatter.records}


def _distance(ablation: Ablation, scatter: Scatter, other: dict[Key, Statistics]) -> tuple[float, bool]:
    """How far `other` moves the eval output from the re-estimated statistics, and whether that stands out."""
    fresh = _re_estimated(scatter)
    (effect,) = ablation.distances(fixed(fresh), fixed(other))
    # An output with few dimensions gives rough estimates, so the channels of some layer must agree.
    confirmed = any(
        _offset(key, other[key], fresh[key]) > _chance_offset(ablation, scatter, key)
        for key in fresh
        if key in other
    )
    chance = _chance(ablation) * max(scatter.total or 0, scatter.noise or 0)
    above_noise = confirmed and effect > thresholds.DRIFT_OVER_NOISE * chance
    return effect, above_noise and ablation.matters(effect, thresholds.DRIFT)


def _chance(ablation: Ablation) -> float:
    """How far apart two averages are by chance, in units of one batch's scatter.

    Each is only an estimate: from these batches, or from as many as the momentum remembers.
    """
    momentum = max(norm.module.momentum or 0 for norm in ablation.norms if norm.has_tid)
    return math.sqrt(1 / len(ablation.cases) + momentum / (2 - momentum))


def _chance_offset(ablation: Ablation, scatter: Scatter, key: Key) -> float:
    """The largest offset of a layer's statistics that counts as noise."""
    spread = max(float(scatter.total_tid(key).norm()), float(scatter.noise_tid(key).norm()))
    return thresholds.LAYER_DRIFT_OVER_NOISE * _chance(ablation) * spread


def _offset(key: Key, statistics: Statistics, reference: Statistics) -> float:
    return float(discrepancy(statistics, reference, key[0].module.eps).norm())


def _running(scatter: Scatter) -> dict[Key, Statistics]:
    return {key: key[0].running for key in scatter.records}


def _compare_with_training(ablation: Ablation, scatter: Scatter, train_cases: Iterable[Case]) -> _Verdict:
    cases = Reservoir(SAMPLE_SIZE, train_cases).items
    if not cases:
        raise InputError("train_batches is empty. Pass some batches of the training data, or leave it out.")
    training = replace(ablation, cases=cases)
    reference = measure_scatter(training, skip_padding=False)
    effect, stale = _distance(training, reference, _running(reference))
    apart, differs = _distance(ablation, scatter, _re_estimated(reference))
    reason = f"On the training batches it moves by {effect:.1%}. The two estimates are {apart:.1%} apart."
    return _Verdict(stale, differs or not stale, reason)


def _judge(ablation: Ablation, scatter: Scatter) -> _Verdict:
    """Tell the two apart without the training data. Both are named if nothing decides."""
    fresh = _re_estimated(scatter)
    off = {key: _offset(key, fresh[key], key[0].running) for key in fresh}
    entry, worst = next(iter(off)), max(off, key=off.__getitem__)
    name = worst[0].label
    if _is_held_back(worst, fresh[worst]):
        updates = int(worst[0].module.num_batches_tracked)
        reason = f"With {updates} updates, {name} has not forgotten its initial values."
        return _Verdict(True, False, reason)
    if off[entry] < min(_chance_offset(ablation, scatter, entry), thresholds.ENTRY_SHARE * off[worst]):
        reason = f"The data fits the first norm to within noise, but {name} is off by {off[worst]:.1%}."
        return _Verdict(True, False, reason)

    search = InputSearch(ablation)
    if search.random_tokens_fit():
        return _Verdict(False, True, "Tokens drawn evenly from the vocabulary fit the statistics better.")
    # A single layer can be fitted by its input, whichever is at fault.
    if len(off) > 1 and search.rescaling_fits():
        return _Verdict(False, True, "A scale and a shift of the inputs remove most of the mismatch.")
    if search.nothing_fits():
        return _Verdict(True, False, "A search finds no inputs that fit the running statistics.")
    return _Verdict(True, True, "These batches cannot tell stale statistics from unfamiliar data.")


def _is_held_back(key: Key, fresh: Statistics) -> bool:
    """Whether the running statistics are off mostly because they started from 0 and 1."""
    norm, _ = key
    running, updates = norm.running, int(norm.module.num_batches_tracked)
    if not updates:  # Statistics loaded from elsewhere may come without a count.
        return bool((running.mean == 0).all() and (running.var == 1).all())
    if not (norm.stock and norm.module.momentum):  # These start from the first batch.
        return False
    kept = (1 - norm.module.momentum) ** updates
    expected = Statistics((1 - kept) * fresh.mean, kept + (1 - kept) * fresh.var)
    return _offset(key, expected, running) < _offset(key, fresh, running) / 2
