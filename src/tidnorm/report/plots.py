"""Plots, described as plain data and drawn as SVG."""

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from tidnorm.report.text import NORM_TITLES, visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Told apart with the common kinds of colour blindness, on a light page and on a dark one.
PALETTE = ("#2f7de1", "#e2592c", "#12a182", "#d99a0b", "#9467d6", "#d9629f", "#38b0d6", "#8f9a27", "#a6714d")
GREY = "#7b8594"
NORM_COLORS = dict(
    zip(NORM_TITLES, (GREY, *(PALETTE[index] for index in (8, 7, 1, 3, 0, 2, 4, 5))), strict=True)
)
# A page replaces these by its own colours, so that plots follow its light or dark theme.
_THEME = {"--muted": "#5b6472", "--line": "#e3e6eb"}
_WIDTH, _HEIGHT = 5.0, 3.2
_MOST_TICKS = 24


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float]
    y: Sequence[float | None]  # None leaves a gap.
    color: str | None = None  # The next of the palette if None.
    spread: Sequence[float | None] | None = None  # Drawn above and below y.
    dashed: bool = False


@dataclass(frozen=True, kw_only=True)
class Plot:
    title: str
    series: Sequence[Series]
    kind: Literal["line", "bar", "points"] = "line"
    x_label: str = ""
    y_label: str = ""
    categories: Sequence[str] = ()  # Names for x = 0, 1, 2, ...
    log_x: bool = False
    log_y: bool = False
    percent_x: bool = False
    percent_y: bool = False  # The values are fractions, and the axis starts at zero.
    y_range: tuple[float, float] | None = None
    marks: Sequence[tuple[float, str]] = ()  # Labelled vertical lines.
    caption: str = ""

    @property
    def legend(self) -> list[tuple[str, str, bool]]:
        """Each labelled series' label, colour, and whether it is dashed."""
        entries = zip(self.series, self.colors, strict=True)
        return [(series.label, color, series.dashed) for series, color in entries if series.label]

    @property
    def colors(self) -> list[str]:
        return [series.color or PALETTE[index % len(PALETTE)] for index, series in enumerate(self.series)]


def inline_svg(plot: Plot) -> str:
    """The plot alone, for a page that shows its title and legend as text."""
    with _figure(_WIDTH, _HEIGHT) as figure:
        _draw(plot, figure.subplots())
        svg = _svg(figure)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])  # Every figure has the same ids.
    for name, color in _THEME.items():
        svg = re.sub(f"(fill|stroke): {color}", rf"\1: var({name})", svg)
    return svg


def standalone_svg(plots: Sequence[Plot]) -> str:
    """One picture of several plots, with their titles and legends."""
    columns = min(len(plots), 2)
    rows = math.ceil(len(plots) / columns)
    legend_rows = math.ceil(max(len(plot.legend) for plot in plots) / 2)
    with _figure(_WIDTH * columns, (_HEIGHT + 0.4 + 0.2 * legend_rows) * rows) as figure:
        figure.set_facecolor("white")
        for plot, panel in zip(plots, figure.subfigures(rows, columns, squeeze=False).flat, strict=False):
            axes = panel.subplots()
            handles = _draw(plot, axes)
            axes.set_title(visible(plot.title), loc="left", fontweight="bold", color="#1b2230", fontsize=11)
            if labelled := [pair for pair in zip(handles, plot.series, strict=True) if pair[1].label]:
                labels = [visible(series.label) for _, series in labelled]
                panel.legend([handle for handle, _ in labelled], labels, loc="outside lower center", ncols=2)
        return _svg(figure)


@contextmanager
def _figure(width: float, height: float) -> Iterator["Figure"]:
    from matplotlib import style
    from matplotlib.figure import Figure

    muted, line = _THEME.values()
    settings: dict[str, Any] = {
        **{"svg.fonttype": "none", "svg.hashsalt": "tidnorm", "text.parse_math": False, "font.size": 10.5},
        **{"font.sans-serif": ["Inter", "Helvetica", "Arial", "DejaVu Sans"], "legend.frameon": False},
        **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), muted),
        **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left"), False),
        **dict.fromkeys(("xtick.major.size", "ytick.major.size", "xtick.minor.size", "ytick.minor.size"), 0),
        **{"axes.grid": True, "axes.grid.axis": "y", "axes.axisbelow": True, "grid.color": line},
        **{
            "axes.edgecolor": line,
            "axes.facecolor": "none",
            "figure.facecolor": "none",
            "xtick.major.pad": 6,
        },
    }
    with style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph|Matplotlib currently does not support"
        )  # The browser draws text.
        yield Figure(figsize=(width, height), layout="constrained")


def _svg(figure: "Figure") -> str:
    output = io.StringIO()
    figure.savefig(output, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return output.getvalue()


def _draw(plot: Plot, axes: "Axes") -> list[Any]:
    handles = [_draw_series(plot, index, axes) for index in range(len(plot.series))]
    for x, label in plot.marks:
        axes.axvline(x, color=_THEME["--muted"], linewidth=0.8, linestyle=(0, (2, 3)))
        axes.annotate(
            visible(label), (x, 1), (4, -2), ("data", "axes fraction"), "offset points", va="top", fontsize=9
        )
    axes.set(xlabel=visible(plot.x_label), ylabel=visible(plot.y_label))
    _scale_axes(plot, axes)
    if plot.categories:
        stride = math.ceil(len(plot.categories) / _MOST_TICKS)
        names = [visible(name if len(name) <= 24 else f"…{name[-23:]}") for name in plot.categories[::stride]]
        slanted = len(names) * max(map(len, names)) > 52
        slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor", "fontsize": 9}
        axes.set_xticks(range(0, len(plot.categories), stride), names, **(slant if slanted else {}))
        axes.set_xlim(-0.5, len(plot.categories) - 0.5)
    return handles


def _draw_series(plot: Plot, index: int, axes: "Axes") -> Any:
    import numpy as np

    series, color = plot.series[index], plot.colors[index]
    x, y = np.array(series.x, dtype=float), np.array(series.y, dtype=float)
    y[~np.isfinite(y) | (plot.log_y & (y <= 0))] = np.nan
    spread = None if series.spread is None else np.nan_to_num(np.array(series.spread, dtype=float))
    slot = index - (len(plot.series) - 1) / 2
    if plot.kind == "bar":
        width = 0.76 / len(plot.series)
        return axes.bar(x + slot * width, y, 0.9 * width, color=color, yerr=spread, ecolor=_THEME["--muted"])
    if plot.kind == "points":
        x += slot * min(0.16, 0.7 / len(plot.series)) * bool(plot.categories)
        face = "none" if series.dashed else color
        return axes.errorbar(x, y, spread, fmt="o", color=color, markerfacecolor=face, elinewidth=1.3)[0]
    if spread is not None:
        axes.fill_between(x, y - spread, y + spread, color=color, alpha=0.14, linewidth=0)
    dashes = (0, (3, 2)) if series.dashed else "-"
    marker = "o" if len(x) <= 8 or np.isfinite(y).sum() == 1 else None
    return axes.plot(x, y, color=color, linewidth=1.9, linestyle=dashes, marker=marker, markersize=4)[0]


def _scale_axes(plot: Plot, axes: "Axes") -> None:
    from matplotlib import ticker

    for name, log, as_percent in (("x", plot.log_x, plot.percent_x), ("y", plot.log_y, plot.percent_y)):
        axis = getattr(axes, f"{name}axis")
        low, high = axis.get_data_interval()
        if log and 0 < high < math.inf:
            axes.set(**{f"{name}scale": "log"})
            if high < 8 * low:
                axis.set_major_locator(ticker.MaxNLocator(5))
            else:
                axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
            axis.set_minor_locator(ticker.NullLocator())
        else:
            whole = name == "x" and all(value == int(value) for series in plot.series for value in series.x)
            axis.set_major_locator(ticker.MaxNLocator(6, steps=(1, 2, 5, 10), integer=whole))
        axis.set_major_formatter(_percent_tick if as_percent else _plain_tick)
    if plot.log_x and len(ticks := {x for series in plot.series for x in series.x}) <= 8:
        axes.set_xticks(sorted(ticks))
    if plot.y_range:
        axes.set_ylim(plot.y_range)
    elif plot.percent_y and not plot.log_y and axes.yaxis.get_data_interval()[0] >= 0:
        axes.set_ylim(bottom=0)


def _plain_tick(value: float, _: int | None) -> str:
    return f"{round(value, 12) + 0:,g}".replace("-", "−")


def _percent_tick(value: float, position: int | None) -> str:
    return f"{_plain_tick(100 * value, position)}%"
