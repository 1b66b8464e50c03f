"""The plots that a study file can ask for."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from tidnorm.experiments.reports.curves import Groups, conditioning_plots, layer_plots, loss_plots, tid_plots
from tidnorm.experiments.reports.outcomes import REFERENCE, Setting, Study, describe, value_text
from tidnorm.experiments.reports.scores import Estimate, Metric, estimate, estimate_of
from tidnorm.report.plots import Plot, Series
from tidnorm.report.text import TASK_TITLES

MOST_PLOTS = 48
_FEW_SETTINGS = 4


def study_plots(study: Study) -> list[Plot]:
    plots = (plot for name in study.plan["plots"] for plot in PLOTS[name](study))
    return [plot for plot in plots if any(y is not None for series in plot.series for y in series.y)]


def _series(study: Study, column: str, values: Sequence[Estimate | None], start: int = 0) -> Series:
    means, spreads = [one and one.mean for one in values], [one and one.spread for one in values]
    return Series(
        study.titles[column], range(start, start + len(values)), means, study.colors[column], spreads
    )


def _axis_label(metric: Metric) -> str:
    return f"{metric.title}, {'lower' if metric.lower_is_better else 'higher'} is better"


def _scores(study: Study) -> Iterator[Plot]:
    swept = [name for name in study.settings[0].where if name not in ("data", "placement")]
    ended = [setting for setting in study.settings if setting.metric]
    if swept:
        for name in swept:
            yield from _sweep(study, ended, name)
    elif len(ended) <= _FEW_SETTINGS or not study.rivals:
        yield from (_one_setting(study, setting, setting.metric) for setting in ended if setting.metric)
    else:
        yield from _gains(study, ended)


def _one_setting(study: Study, setting: Setting, metric: Metric) -> Plot:
    series = [
        replace(_series(study, column, [estimate_of(outcome.runs, metric.key)], start), label="")
        for start, (column, outcome) in enumerate(setting.outcomes.items())
    ]
    names = list(study.titles.values())
    return Plot(
        title=setting.title, kind="points", series=series, categories=names, y_label=_axis_label(metric)
    )


def _sweep(study: Study, ended: list[Setting], name: str) -> Iterator[Plot]:
    lines = defaultdict(list)
    for setting in ended:
        lines[describe({key: value for key, value in setting.where.items() if key != name})].append(setting)
    for title, settings in lines.items():
        values = [setting.where[name] for setting in settings]
        # One axis needs one metric, so perplexity stands in wherever any point needs it.
        metric = min((setting.metric for setting in settings if setting.metric), key=lambda one: one.key)
        for key, label in ((metric.key, _axis_label(metric)), ("gap", "Gap between training and inference")):
            series = [
                _series(
                    study, column, [estimate_of(setting.outcomes[column].runs, key) for setting in settings]
                )
                for column in study.titles
            ]
            yield Plot(
                title=title if key != "gap" else f"{title}: the gap",
                kind="line" if all(type(value) in (int, float) for value in values) else "points",
                series=[one for one in series if any(y is not None for y in one.y)],
                categories=[value_text(name, value) for value in values],
                x_label=name,
                y_label=label,
                log_y=key != "gap" and metric.lower_is_better,
                percent_y=key == "gap",
            )


def _gain(setting: Setting, column: str) -> Estimate | None:
    metric, reference = setting.metric, setting.mean(REFERENCE)
    if metric is None or reference is None:
        return None
    scores = (run.get(metric.key) for run in setting.outcomes[column].runs)
    return estimate(metric.gain(score, reference) for score in scores if score is not None)


def _gains(study: Study, ended: list[Setting]) -> Iterator[Plot]:
    panels = defaultdict(list)
    for setting in ended:
        panels[bool(setting.metric and setting.metric.lower_is_better), setting.where["placement"]].append(
            setting
        )
    for (perplexity, placement), settings in sorted(panels.items()):
        yield Plot(
            title=f"Gain over LayerNorm, {value_text('placement', placement)}",
            kind="bar",
            series=[
                _series(study, column, [_gain(one, column) for one in settings]) for column in study.rivals
            ],
            categories=[setting.where["data"] for setting in settings],
            y_label="Gain, % of perplexity" if perplexity else "Gain, points",
        )


def _ranks(values: Sequence[float]) -> list[float]:
    return [sum((other < value) + (other == value) / 2 for other in values) for value in values]


def _deficit(study: Study) -> Iterator[Plot]:
    """Does a setting's TID, or its gap, tell how far plain BN falls behind there?"""
    for key, name in (("mean_tid", "Mean TID"), ("var_tid", "Variance TID"), ("gap", "Gap")):
        by_task = defaultdict(list)
        for setting in study.settings:
            x, ours, reference = setting.mean("bn", key), setting.mean("bn"), setting.mean(REFERENCE)
            if setting.metric and x is not None and ours is not None and reference:
                change = ours / reference - 1
                if setting.outcomes["bn"].verdict != "uninformative":
                    by_task[setting.task].append((x, change if setting.metric.lower_is_better else -change))
        xs, ys = ([point[axis] for points in by_task.values() for point in points] for axis in (0, 1))
        title = f"{name} and BN's deficit"
        if len(set(xs)) > 2 and len(set(ys)) > 2:
            title += f" (rank correlation {statistics.correlation(_ranks(xs), _ranks(ys)):.2f})"
        yield Plot(
            title=title,
            kind="points",
            series=[
                Series(TASK_TITLES[task], [x for x, _ in points], [y for _, y in points])
                for task, points in by_task.items()
            ],
            x_label=name,
            y_label="Behind LayerNorm, relative",
            percent_x=True,
            percent_y=True,
            caption=f"A point for each of the {len(xs)} informative settings.",
        )


def _for_each_setting(*makers: Callable[[Groups], list[Plot]]) -> Callable[[Study], Iterator[Plot]]:
    def plots(study: Study) -> Iterator[Plot]:
        colors = {title: study.colors[column] for column, title in study.titles.items()}
        for setting in study.settings:
            groups = {column: outcome.runs for column, outcome in setting.outcomes.items()}
            for plot in (plot for maker in makers for plot in maker(groups)):
                series = [replace(one, color=colors[one.label]) for one in plot.series]
                yield replace(plot, title=f"{setting.title}: {plot.title}", series=series)

    return plots


PLOTS: dict[str, Callable[[Study], Iterable[Plot]]] = {
    "scores": _scores,
    "loss": _for_each_setting(loss_plots),
    "tid": _for_each_setting(tid_plots, layer_plots),
    "conditioning": _for_each_setting(conditioning_plots),
    "deficit": _deficit,
}
