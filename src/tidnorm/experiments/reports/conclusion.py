"""A comparison's result in words. Every claim follows from the runs, by the rule in `scores`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from tidnorm.experiments.reports.scores import (
    LEAST_USEFUL_BLEU,
    Metric,
    Run,
    diverged,
    estimate_of,
    is_informative,
    mean_of,
    metric_for,
    verdict,
)
from tidnorm.report.text import NORM_TITLES, count, listing, number, percent

_FEW_EXAMPLES, _FEW_STEPS = 100, 300
_VERBS = {"win": ("beats", "beat"), "tie": ("matches", "match"), "loss": ("falls behind", "fall behind")}


class Comparison:
    """The runs of one placement, by norm."""

    def __init__(self, data: Mapping[str, Any], runs: list[Run]) -> None:
        self.data, self.runs = data, runs
        by_norm = defaultdict(list)
        for run in self.runs:
            by_norm[run["norm"]].append(run)
        self.by_norm: dict[str, list[Run]] = dict(by_norm)
        self.reference = self.by_norm.get("ln", [])
        self.metric = metric_for(self.reference or self.runs)
        self.verdicts = {
            norm: verdict(runs, self.reference, self.metric)
            for norm, runs in self.by_norm.items()
            if self.reference and norm != "ln"
        }

    def mean(self, norm: str, key: str | None = None) -> float | None:
        return mean_of(self.by_norm.get(norm, []), key or self.metric.key)


def comparisons(results: Mapping[str, Any]) -> list[Comparison]:
    """One for each placement in the contents of a `results.json`."""
    by_placement = defaultdict(list)
    for run in results["runs"]:
        by_placement[run["placement"]].append(run)
    return [Comparison(results["data"], runs) for runs in by_placement.values()]


class Conclusion(NamedTuple):
    headline: str
    findings: list[str]
    warnings: list[str]


def conclude(comparison: Comparison) -> Conclusion:
    findings = [_scores(comparison), _switch(comparison), _discrepancy(comparison)]
    return Conclusion(_headline(comparison), [text for text in findings if text], _warnings(comparison))


def _name(norm: str) -> str:
    """As it stands inside a sentence."""
    return {"bn": "plain BN", "balanced": "balanced BN"}.get(norm, NORM_TITLES.get(norm, norm))


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _value(value: float | None, metric: Metric) -> str:
    return f"{number(value)}% accuracy" if metric.name == "accuracy" else f"{number(value)} {metric.name}"


def _headline(comparison: Comparison) -> str:
    metric = comparison.metric
    scores = {norm: score for norm in comparison.by_norm if (score := comparison.mean(norm)) is not None}
    if not scores:
        return "Every run diverged."
    if not comparison.verdicts:
        best = (min if metric.lower_is_better else max)(scores, key=scores.__getitem__)
        level = sum(score == scores[best] for score in scores.values()) > 1
        rank = f", {'level with ' * level}the best of these norms" if len(scores) > 1 else ""
        return _sentence(f"{_name(best)} reaches {_value(scores[best], metric)}{rank}")
    if "ln" not in scores:
        return "LayerNorm diverged, so there is nothing to compare with."
    if "uninformative" in comparison.verdicts.values():
        return "LayerNorm does not clearly beat a trivial baseline here, so no norm is judged against it."
    clauses: list[str] = []
    for outcome, verbs in _VERBS.items():
        if names := [_name(norm) for norm, found in comparison.verdicts.items() if found == outcome]:
            whom = " LayerNorm" if not clauses else "" if outcome == "loss" else " it"
            clauses.append(f"{listing(names)} {verbs[len(names) > 1]}{whom}")
    return _sentence("; ".join(clauses))


def _scores(comparison: Comparison) -> str:
    norms = sorted(comparison.by_norm, key=lambda norm: norm != "ln")
    if not (scored := [norm for norm in norms if comparison.mean(norm) is not None]):
        return ""
    first, *others = scored
    split = "test" if comparison.runs[0]["split"] == "test" else "validation"
    parts = [f"{_name(first)} reaches {_value(comparison.mean(first), comparison.metric)}"]
    parts += [f"{_name(norm)} {number(comparison.mean(norm))}" for norm in others]
    direction = " (lower is better)" if comparison.metric.lower_is_better else ""
    return _sentence(f"on the {split} data, {listing(parts)}{direction}")


def _switch(comparison: Comparison) -> str:
    """What plain BN loses by changing from batch statistics to running ones."""
    metric, runs = comparison.metric, comparison.by_norm.get("bn", [])
    deployed, trained = estimate_of(runs, metric.key), estimate_of(runs, metric.batch_key)
    if deployed is None or trained is None:
        return ""
    outcome, behind = metric.compare(trained, deployed), comparison.verdicts.get("bn") == "loss"
    reference = estimate_of(comparison.reference, metric.key)
    if outcome == "win" and behind and reference:
        share = "part of " if metric.compare(trained, reference) == "loss" else ""
        reading = f"the switch to running statistics explains {share}its deficit"
    elif outcome == "win":
        reading = "the switch to running statistics costs it the difference"
    elif outcome == "tie":
        reading = "the switch to running statistics changes its score little"
    else:
        reading = "it does better on the running statistics"
    if behind and outcome != "win":
        reading += ", so that alone does not explain its deficit"
    text = (
        f"On batch statistics, as in training, the same BN weights reach {number(trained.mean)}: {reading}."
    )
    if comparison.data["task"] == "lm":
        text += " Batch statistics let a language model see later tokens, so that figure is no real score."
    return text


def _discrepancy(comparison: Comparison) -> str:
    def each(key: str) -> str:
        values = {norm: comparison.mean(norm, key) for norm in comparison.by_norm}
        return listing(
            [f"{percent(value)} for {_name(norm)}" for norm, value in values.items() if value is not None]
        )

    if not (tid := each("var_tid")):
        return ""
    text = f"Batch statistics differ from the running ones (variance TID) by {tid}."
    if gap := each("gap"):
        text += f" The outputs on the two differ (the gap) by {gap}."
    if step := next((run.get("frozen_at") for run in comparison.by_norm.get("balanced", [])), None):
        text += f" Balanced BN froze its statistics at step {step:,}; its TID is from just before."
    return text


def _warnings(comparison: Comparison) -> list[str]:
    metric, warnings = comparison.metric, []
    for norm, runs in comparison.by_norm.items():
        if failed := sum(map(diverged, runs)):
            warnings.append(_sentence(f"{_name(norm)} diverged in {failed} of {count(len(runs), 'run')}"))
    judged = comparison.reference or comparison.runs
    if mean_of(judged, metric.key) is not None:
        if metric.key != "score":
            warnings.append(f"BLEU is under {LEAST_USEFUL_BLEU:g}, so the norms are judged by perplexity.")
        if not is_informative(judged, metric):
            warnings.append(
                f"A trivial baseline reaches {_value(mean_of(judged, metric.baseline_key), metric)}, which "
                "is not clearly beaten. Train longer (--steps), or on more data."
            )
    if not (scored := [run for run in comparison.runs if not diverged(run)]):
        return warnings
    several = len({run["norm"] for run in scored}) > 1
    if (size := comparison.data["sizes"][scored[0]["split"]]) < _FEW_EXAMPLES:
        warnings.append(f"The scores rest on only {count(size, 'example')}, so a difference may be chance.")
    if several and (steps := scored[0]["steps"]) < _FEW_STEPS:
        warnings.append(
            f"A run of {count(steps, 'step')} shows which norm starts fastest, not which ends best."
        )
    if several and all(len(runs) == 1 for runs in comparison.by_norm.values()):
        warnings.append("With one seed, a small difference may be chance. Add --seeds 3 to see the spread.")
    if comparison.runs[0]["split"] != "test":
        warnings.append("The data has no test file, so these are validation scores.")
    return warnings
