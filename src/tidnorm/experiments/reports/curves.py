"""Plots of what runs recorded, by step and by layer: a series for each group of runs, over its seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tidnorm.experiments.reports.scores import Run, estimate
from tidnorm.report.plots import NORM_COLORS, Plot, Series
from tidnorm.report.text import NORM_TITLES

Groups = Mapping[str, Sequence[Run]]

MOST_POINTS = 400
_DEPTH = "Norm layer, counted from the input"
_TID_TITLES = {"mean_tid": "Mean TID", "var_tid": "Variance TID"}


def averaged(name: str, points: Iterable[tuple[float, float | None]]) -> Series:
    """The mean and spread of y at each x where it was measured. A norm gets its own title and colour."""
    values = defaultdict(list)
    for x, y in points:
        values[x].append(y)
    found = {x: one for x in sorted(values) if (one := estimate(values[x]))}
    means, spreads = [one.mean for one in found.values()], [one.spread for one in found.values()]
    return Series(NORM_TITLES.get(name, name), list(found), means, NORM_COLORS.get(name), spreads)


def _over_steps(groups: Groups, key: str) -> list[Series]:
    series = []
    for name, runs in groups.items():
        curves = [run["curves"] for run in runs if run.get("curves", {}).get(key)]
        measured = [
            [point for point in zip(c["step"], c[key], strict=True) if point[1] is not None] for c in curves
        ]
        stride = math.ceil(max(map(len, measured), default=0) / MOST_POINTS) or 1
        series.append(averaged(name, (point for points in measured for point in points[::stride])))
    return series


def _freeze_marks(groups: Groups) -> list[tuple[float, str]]:
    steps = {run.get("frozen_at") for runs in groups.values() for run in runs} - {None}
    return [(step, "freeze") for step in steps if step and len(steps) == 1]


def _drawn(plots: Iterable[Plot]) -> list[Plot]:
    """Without empty series and plots. Colours are fixed first, so that a group has the same in every plot."""
    kept = []
    for plot in plots:
        series = [
            replace(one, color=color) for one, color in zip(plot.series, plot.colors, strict=True) if one.x
        ]
        if series:
            kept.append(replace(plot, series=series))
    return kept


def loss_plots(groups: Groups) -> list[Plot]:
    titles = {"train_loss": "Training loss", "valid_loss": "Validation loss, in eval mode"}
    marks = _freeze_marks(groups)
    return _drawn(
        Plot(title=title, series=_over_steps(groups, key), x_label="Step", log_y=True, marks=marks)
        for key, title in titles.items()
    )


def tid_plots(groups: Groups) -> list[Plot]:
    marks = _freeze_marks(groups)
    return _drawn(
        Plot(
            title=f"{title} over training",
            series=_over_steps(groups, key),
            x_label="Step",
            percent_y=True,
            marks=marks,
        )
        for key, title in _TID_TITLES.items()
    )


def by_layer(groups: Groups, field: str, key: str) -> list[Series]:
    """One figure of each run's `field`, which maps its layers, in order, to their figures."""
    return [
        averaged(
            name,
            (
                (depth, figures[key])
                for run in runs
                for depth, figures in enumerate((run.get(field) or {}).values(), 1)
            ),
        )
        for name, runs in groups.items()
    ]


def layer_plots(groups: Groups) -> list[Plot]:
    return _drawn(
        Plot(
            title=f"{title} by layer",
            series=by_layer(groups, "layers", key),
            x_label=_DEPTH,
            percent_y=True,
        )
        for key, title in _TID_TITLES.items()
    )


def conditioning_plots(groups: Groups) -> list[Plot]:
    titles = {
        "c_max": "Largest eigenvalue",
        "c_50": "Condition number at 50%",
        "c_80": "Condition number at 80%",
    }
    return _drawn(
        Plot(
            title=title,
            series=by_layer(groups, "conditioning", key),
            x_label=_DEPTH,
            log_y=True,
        )
        for key, title in titles.items()
    )
