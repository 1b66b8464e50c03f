"""A study's table, as CSV, Markdown and a page, and its plots."""

from collections.abc import Iterator
from pathlib import Path

from tidnorm._core.files import write_text
from tidnorm.experiments.reports.comparison import score_cell
from tidnorm.experiments.reports.outcomes import REFERENCE, Outcome, Setting, Study, describe, value_text
from tidnorm.experiments.reports.scores import RULE, diverged, estimate_of
from tidnorm.experiments.reports.study_plots import MOST_PLOTS, study_plots
from tidnorm.report.page import write_page
from tidnorm.report.plots import standalone_svg
from tidnorm.report.table import Cell, Table, csv_text, markdown_text
from tidnorm.report.terminal import print_table, print_text
from tidnorm.report.text import MISSING, count, listing, number, percent

_MARKS = {"win": "▲", "tie": "=", "loss": "▼", "uninformative": "?"}
_KEY = "Against LayerNorm: " + ", ".join(f"{mark} {name}" for name, mark in _MARKS.items())
LEGEND = (
    f"Mean ± standard deviation over seeds. {_KEY}, "
    f"since LayerNorm does not clearly beat the trivial baseline. {RULE}"
)


def write_study(study: Study, folder: Path) -> None:
    plots, table, findings, warnings = study_plots(study), _table(study), _findings(study), _warnings(study)
    if len(plots) > MOST_PLOTS:
        warnings.append(f"Only the first {MOST_PLOTS} of {len(plots):,} plots are drawn.")
        plots = plots[:MOST_PLOTS]
    write_text(folder / "table.csv", csv_text(_csv_rows(study)))
    paragraphs = [markdown_text(text) for text in [LEGEND, *findings, *warnings]]
    write_text(folder / "table.md", "\n".join([table.markdown(), *(f"{text}\n" for text in paragraphs)]))
    if plots:
        write_text(folder / "plots.svg", standalone_svg(plots))
    else:
        (folder / "plots.svg").unlink(missing_ok=True)  # It would show an earlier plan.
    write_page(
        "study.html",
        folder / "report.html",
        plan=study.plan,
        size=f"{count(len(study.settings), 'setting')} · {count(len(study.plan['seeds']), 'seed')}",
        findings=findings,
        warnings=warnings,
        figures=list(_figures(study)),
        table=table,
        legend=LEGEND,
        details=_details(study),
        notes=_notes(study),
        plots=plots,
    )


def print_study(study: Study) -> None:
    print_text(f"\n{study.plan['title']}\n", "bold")
    print_table(_table(study))
    if study.rivals:
        print_text(f"{_KEY}.", "dim")
    for finding in _findings(study):
        print_text(finding)
    for warning in _warnings(study):
        print_text(warning, "yellow")


def _findings(study: Study) -> list[str]:
    findings = []
    for column in study.rivals:
        if not (tally := study.tally(column)):
            continue
        parts = [
            count(tally["win"], "win"),
            count(tally["tie"], "tie"),
            count(tally["loss"], "loss", "losses"),
        ]
        parts += [f"{tally['uninformative']} uninformative"] * bool(tally["uninformative"])
        findings.append(
            f"{study.titles[column]} beats or matches LayerNorm in {tally['win'] + tally['tie']} of "
            f"{count(tally.total(), 'setting')}: {listing(parts)}."
        )
    return findings


def _figures(study: Study) -> Iterator[tuple[str, str, str, str]]:
    for column in study.rivals:
        if tally := study.tally(column):
            score = f"{tally['win'] + tally['tie']} of {tally.total()}"
            yield study.titles[column], score, f"won or tied; {tally['win']} won", study.colors[column]


def _warnings(study: Study) -> list[str]:
    warnings = []
    if study.missing:
        total = study.missing + len(study.runs)
        warnings.append(
            f"Not finished: {study.missing:,} of {count(total, 'run')} to go. Run the study again."
        )
    if failed := sum(map(diverged, study.runs.values())):
        warnings.append(f"{count(failed, 'run')} diverged. To diverge more often than LayerNorm is a loss.")
    if untested := [name for name, data in study.plan["data"].items() if not data["sizes"]["test"]]:
        warnings.append(
            f"With no test file, {listing(untested)} is scored on the data that choices are made on."
        )
    return warnings


def _where(setting: Setting) -> list[str]:
    return [value_text(name, value) for name, value in setting.where.items()]


def _axes(study: Study) -> list[str]:
    return [name.title() if name in ("data", "placement") else name for name in study.settings[0].where]


def _baseline(setting: Setting) -> float | None:
    if setting.metric is None:
        return None
    found = (setting.mean(column, setting.metric.baseline_key) for column in setting.outcomes)
    return next((value for value in found if value is not None), None)


def _cell(setting: Setting, outcome: Outcome) -> Cell:
    if setting.metric is None or not outcome.runs:
        return Cell(MISSING)
    cell = score_cell(outcome.runs, setting.metric.key, outcome.verdict)
    choice = f"({', '.join(value_text(*item) for item in outcome.choice.items())})" if outcome.choice else ""
    return cell._replace(detail=" ".join(filter(None, [cell.detail, choice, _MARKS.get(outcome.verdict)])))


def _table(study: Study) -> Table:
    def heading(column: str) -> str:
        chosen = {name: None for setting in study.settings for name in setting.outcomes[column].choice}
        return study.titles[column] + f" ({', '.join(chosen)})" * bool(chosen)

    rows: list[list[Cell | str]] = [
        [
            *_where(setting),
            setting.metric.name if setting.metric else MISSING,
            number(_baseline(setting)),
            *(_cell(setting, outcome) for outcome in setting.outcomes.values()),
        ]
        for setting in study.settings
    ]
    axes = _axes(study)
    return Table([*axes, "Metric", "Trivial", *map(heading, study.titles)], rows, text_columns=len(axes) + 1)


def _ended(study: Study) -> Iterator[tuple[Setting, str, Outcome]]:
    for setting in study.settings:
        yield from (
            (setting, column, outcome) for column, outcome in setting.outcomes.items() if outcome.runs
        )


def _details(study: Study) -> Table:
    rows: list[list[Cell | str]] = [
        [
            *_where(setting),
            Cell(study.titles[column], color=study.colors[column]),
            number(setting.mean(column)),
            number(setting.mean(column, setting.metric.batch_key)),
            *(percent(setting.mean(column, key)) for key in ("mean_tid", "var_tid", "gap")),
        ]
        for setting, column, _ in _ended(study)
        if setting.metric and column != REFERENCE
    ]
    axes = _axes(study)
    header = [*axes, "Norm", "Score", "On batch statistics", "Mean TID", "Var. TID", "Gap"]
    return Table(header, rows, text_columns=len(axes) + 1)


def _notes(study: Study) -> dict[str, list[str]]:
    """What the reader inferred, and what tokenising cut short, for each dataset."""
    notes = {name: dict.fromkeys(data["notes"]) for name, data in study.plan["data"].items()}
    for setting, _, outcome in _ended(study):
        notes[setting.where["data"]] |= dict.fromkeys(outcome.runs[0].get("notes", ()))
    return {name: list(found) for name, found in notes.items()}


def _csv_rows(study: Study) -> Iterator[list[str | float | None]]:
    figures = ["mean_tid", "var_tid", "gap", "seconds"]
    yield [
        *study.settings[0].where,
        *("norm", "chosen", "metric", "split", "mean", "std", "seeds", "diverged", "against_ln"),
        *("valid", "baseline", "batch_stats", "bleu", "perplexity", *figures),
    ]
    for setting, column, outcome in _ended(study):
        if (metric := setting.metric) is None:
            continue
        first, score = outcome.runs[0], estimate_of(outcome.runs, metric.key)
        bleu = setting.mean(column, "score") if first["metric"] == "BLEU" else None
        scores = [
            setting.mean(column, key) for key in (metric.valid_key, metric.baseline_key, metric.batch_key)
        ]
        row = [
            *setting.where.values(),
            *(column, describe(outcome.choice), metric.name, first["split"]),
            *(
                score and score.mean,
                score and score.spread,
                len(outcome.runs),
                sum(map(diverged, outcome.runs)),
            ),
            *(
                outcome.verdict,
                *scores,
                bleu,
                *(setting.mean(column, key) for key in ("perplexity", *figures)),
            ),
        ]
        yield [float(f"{value:.6g}") if isinstance(value, float) else value for value in row]
