"""The table and the page of one comparison, from the contents of its `results.json`."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tidnorm.experiments.reports.conclusion import Comparison, comparisons, conclude
from tidnorm.experiments.reports.curves import layer_plots, loss_plots, tid_plots
from tidnorm.experiments.reports.scores import RULE, Run, diverged, estimate_of, mean_of
from tidnorm.report.page import write_page
from tidnorm.report.plots import NORM_COLORS
from tidnorm.report.table import Cell, Table
from tidnorm.report.terminal import print_table, print_text
from tidnorm.report.text import (
    MISSING,
    NORM_TITLES,
    PLACEMENT_TITLES,
    TASK_TITLES,
    count,
    listing,
    number,
    percent,
)

MOST_SAMPLES = 5
_VERDICT_WORDS = {"win": "better", "tie": "tie", "loss": "worse"}


def write_report(results: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    write_page(
        "comparison.html",
        path,
        data=results["data"],
        description=describe(results["data"], results["runs"]),
        sections=[_section(comparison) for comparison in comparisons(results)],
        rule=RULE,
        settings=_settings_table(results["runs"]),
    )


def print_results(results: Mapping[str, Any]) -> None:
    """Print each placement's table, then its conclusion."""
    for comparison in comparisons(results):
        conclusion = conclude(comparison)
        print_text(f"\n{describe(comparison.data, comparison.runs)}\n", "bold")
        print_table(summary_table(comparison))
        print_text(f"\n{conclusion.headline}", "bold")
        for finding in conclusion.findings:
            print_text(finding)
        for warning in conclusion.warnings:
            print_text(warning, "yellow")


def _section(comparison: Comparison) -> dict[str, Any]:
    return {
        "placement": PLACEMENT_TITLES[comparison.runs[0]["placement"]],
        "conclusion": conclude(comparison),
        "figures": [_figure(comparison, norm) for norm in comparison.by_norm],
        "table": summary_table(comparison),
        "metric": comparison.metric,
        "baseline": mean_of(comparison.runs, comparison.metric.baseline_key),
        "runs": _runs_table(comparison),
        "loss_plots": loss_plots(comparison.by_norm),
        "tid_plots": tid_plots(comparison.by_norm) + layer_plots(comparison.by_norm),
        "samples": _samples(comparison),
    }


def describe(data: Mapping[str, Any], runs: Sequence[Run]) -> str:
    placements = listing(list(dict.fromkeys(PLACEMENT_TITLES[run["placement"]] for run in runs)))
    steps, seeds = max(run["steps"] for run in runs), len({run["seed"] for run in runs})
    return " · ".join(
        [data["name"], TASK_TITLES[data["task"]], placements, count(steps, "step"), count(seeds, "seed")]
    )


def norm_cell(norm: str) -> Cell:
    return Cell(NORM_TITLES.get(norm, norm), color=NORM_COLORS.get(norm, ""))


def score_cell(runs: Sequence[Run], key: str, tone: str = "") -> Cell:
    """The mean and spread of the runs that finished."""
    if (found := estimate_of(runs, key)) is None:
        return Cell("diverged", tone=tone) if runs and all(map(diverged, runs)) else Cell(MISSING)
    failed = sum(map(diverged, runs))
    return Cell(
        number(found.mean), f"{found.spread_text}{f' ({failed} diverged)' if failed else ''}".strip(), tone
    )


def summary_table(comparison: Comparison) -> Table:
    metric = comparison.metric

    def against_reference(runs: Sequence[Run]) -> Cell:
        outcome = comparison.verdicts.get(runs[0]["norm"], "")
        difference = metric.difference_text(mean_of(runs, metric.key), comparison.mean("ln"))
        if outcome not in _VERDICT_WORDS:
            return Cell(difference if outcome else MISSING)
        return Cell(difference, _VERDICT_WORDS[outcome], outcome)

    columns: dict[str, Callable[[Sequence[Run]], Cell]] = {
        metric.title: lambda runs: score_cell(runs, metric.key),
        "Against LayerNorm": against_reference,
        "On batch statistics": lambda runs: score_cell(
            [run for run in runs if not diverged(run)], metric.batch_key
        ),
    }
    if comparison.runs[0]["metric"] == "BLEU":
        name, key = ("Perplexity", "perplexity") if metric.key == "score" else ("BLEU", "score")
        columns[name] = lambda runs: score_cell(runs, key)
    columns |= {
        "Mean TID": lambda runs: Cell(percent(mean_of(runs, "mean_tid"))),
        "Var. TID": lambda runs: Cell(percent(mean_of(runs, "var_tid"))),
        "Gap": lambda runs: Cell(percent(mean_of(runs, "gap"))),
        "Time": lambda runs: Cell(f"{sum(run['seconds'] for run in runs) / len(runs):,.0f} s"),
    }
    cells = {name: list(map(cell_of, comparison.by_norm.values())) for name, cell_of in columns.items()}
    filled = {name: column for name, column in cells.items() if any(cell.text != MISSING for cell in column)}
    return Table(
        ["Norm", *filled], list(zip(map(norm_cell, comparison.by_norm), *filled.values(), strict=True))
    )


def _figure(comparison: Comparison, norm: str) -> tuple[str, str, str, str]:
    metric, name = comparison.metric, norm_cell(norm)
    score = score_cell(comparison.by_norm[norm], metric.key)
    detail = f"{score.detail} {metric.name}".strip()
    if (outcome := comparison.verdicts.get(norm)) in _VERDICT_WORDS:
        detail += f" · {'ties' if outcome == 'tie' else 'beats' if outcome == 'win' else 'behind'} LayerNorm"
    return name.text, score.text, detail, name.color


def _samples(comparison: Comparison) -> list[list[tuple[Cell, str]]]:
    """For each sample, its source, its reference, and the output of each norm's first seed."""
    outputs = defaultdict(list)
    for norm, runs in comparison.by_norm.items():
        for sample in next((run["samples"] for run in runs if run.get("samples")), [])[:MOST_SAMPLES]:
            outputs[sample["input"], sample["reference"]].append((norm_cell(norm), sample["output"]))
    return [
        [(Cell("Source"), source), (Cell("Reference"), reference), *found]
        for (source, reference), found in outputs.items()
    ]


def _runs_table(comparison: Comparison) -> Table:
    metric = comparison.metric
    header = [
        "Norm",
        "Seed",
        metric.title,
        "Validation",
        "On batch statistics",
        "Mean TID",
        "Var. TID",
        "Gap",
    ]
    rows: list[list[Cell | str]] = [
        [
            norm_cell(run["norm"]),
            str(run["seed"]),
            score_cell([run], metric.key),
            *(number(run.get(key)) for key in (metric.valid_key, metric.batch_key)),
            *(percent(run.get(key)) for key in ("mean_tid", "var_tid", "gap")),
        ]
        for run in comparison.runs
    ]
    return Table(header, rows)


def _settings_table(runs: Sequence[Run]) -> Table:
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for run in runs:
        for name, value in run.get("settings", {}).items():
            if value is not None:
                values[name][str(value)] = None
    return Table(
        ["Setting", "Value"], [[name, ", ".join(found)] for name, found in values.items()], text_columns=2
    )
