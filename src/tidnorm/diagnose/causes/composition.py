"""Batches that differ by more than sampling noise: in their length, or in what else they were sorted by."""

import math

import torch

from tidnorm.diagnose import thresholds
from tidnorm.diagnose.cases import Case
from tidnorm.diagnose.causes.ablation import Ablation, Key, beyond, finding, using
from tidnorm.diagnose.causes.scatter import Scatter
from tidnorm.diagnose.diagnosis import Finding
from tidnorm.diagnose.statistics import Statistics, stack

_BATCHES_PER_TERM = 3  # Of the polynomial in length. With fewer, chance alone gives a good fit.


def check_composition(ablation: Ablation, scatter: Scatter) -> list[Finding]:
    total, noise = scatter.total, scatter.noise
    if total is None:
        return [finding(name, None, "It takes several batches.") for name in ("length", "order")]
    # An output with few dimensions gives rough estimates, so the channels of some layer must agree.
    factor = thresholds.COMPOSITION_OVER_NOISE
    confirmed = any(
        scatter.total_tid(key).norm() > factor * scatter.noise_tid(key).norm() for key in scatter.records
    )
    systematic = beyond(total, noise) if confirmed and noise is not None and total > factor * noise else None
    length = _check_length(ablation, scatter, total, systematic)
    if noise is None:
        return [length, finding("order", None, "It takes two samples in a batch.")]
    evidence = (
        f"With running statistics taken from these very batches the gap is {total:.1%}, "
        f"and sampling noise accounts for {min(noise, total):.1%}."
    )
    if length.found:
        return [length, finding("order", False, f"{evidence} Length explains most of the rest.")]
    found = systematic is not None and ablation.matters(systematic, thresholds.COMPOSITION)
    return [length, finding("order", found, evidence, beyond(total, noise))]


def _check_length(ablation: Ablation, scatter: Scatter, total: float, systematic: float | None) -> Finding:
    """Predict each batch's statistics from its length alone, and see how much of the gap that closes."""
    lengths = {case: _length(case, scatter) for case in ablation.cases}
    shortest, longest, batches = min(lengths.values()), max(lengths.values()), len(lengths)
    if longest < 1.05 * shortest:
        return finding("length", None, "The batches have about the same mean length.")
    if batches < 3:
        return finding("length", None, "It takes three batches or more.")
    terms = min(max(2, batches // _BATCHES_PER_TERM), 4, len(set(lengths.values())))
    predicted = {key: _fit(key, scatter, lengths, terms) for key in scatter.records}
    (left,) = ablation.distances(
        scatter.intervention, using(lambda call: predicted.get(call.key, {}).get(call.case))
    )
    left *= math.sqrt(batches / (batches - terms))  # The fit has also absorbed some noise.
    explained = beyond(total, left)
    to_explain = systematic or (total if batches >= terms * _BATCHES_PER_TERM else math.inf)
    return finding(
        "length",
        explained**2 >= thresholds.LENGTH_SHARE * to_explain**2
        and ablation.matters(explained, thresholds.COMPOSITION),
        f"Mean length differs {longest / shortest:.1f}-fold between batches. One set of statistics for all "
        f"leaves a gap of {total:.1%}; statistics predicted from each batch's length leave {left:.1%}.",
        explained,
    )


def _length(case: Case, scatter: Scatter) -> float:
    """Any measure in proportion to the length serves, since the fit is in its logarithm."""
    for by_case in scatter.records.values():
        if case in by_case and (length := by_case[case].length):
            return length
    for mask in case.masks.values():
        return max(1.0, float(mask.sum()) / len(mask))
    return next((t.shape[1:].numel() for t in case.inputs.tensors().values() if t.numel()), 1)


def _fit(key: Key, scatter: Scatter, lengths: dict[Case, float], terms: int) -> dict[Case, Statistics]:
    records, eps = scatter.records[key], key[0].module.eps
    logs = torch.tensor([lengths[case] for case in records], dtype=torch.float64).log()
    powers = (logs - logs.mean())[:, None] ** torch.arange(terms)
    mean, var = stack([record.statistics for record in records.values()])
    projection = (powers @ torch.linalg.pinv(powers)).to(mean)
    # Fitting the logarithm keeps the variance positive.
    fitted = zip(projection @ mean, ((projection @ (var + eps).log()).exp() - eps).clamp(min=0), strict=True)
    return {case: Statistics(*pair) for case, pair in zip(records, fitted, strict=True)}
