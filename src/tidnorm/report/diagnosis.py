"""A diagnosis as text and as a page, from `Diagnosis.to_dict()`."""

import math
import os
import textwrap
from collections.abc import Mapping
from typing import Any

from tidnorm.report.page import write_page
from tidnorm.report.plots import GREY, Plot, Series
from tidnorm.report.table import Cell, Table
from tidnorm.report.text import MISSING, count, number, percent, visible

Data = Mapping[str, Any]

_WIDTH = 100
_MOST_ROWS = 16  # Layers in the text. The page has them all.
_VERDICTS = {True: Cell("found", tone="loss"), False: Cell("not found", tone="win"), None: Cell("not tested")}


def diagnosis_text(data: Data) -> str:
    figures = "   ".join(f"{label}: {value}" for label, value, _, _ in _figures(data))
    blocks = [_wrapped(data["summary"]), _wrapped(figures)]
    if data["layers"]:
        blocks.append(_shortened(_layer_table(data), [_weight(layer) for layer in data["layers"].values()]))
    elif data["conditioning"]:
        worst = [numbers["c_80"] for numbers in data["conditioning"].values()]
        blocks.append(_shortened(_conditioning_table(data), worst))
    for finding in data["findings"]:
        if finding["found"]:
            blocks.append(f"{finding['title']}\n{_wrapped(finding['evidence'], '  ', '  ')}")
    if "small_batch" in data["causes"]:
        blocks.append(_batch_size_table(data).plain())
    blocks += [_wrapped(note, "Note: ", "  ") for note in data["notes"]]
    blocks.append("\n".join(["What to do", *(_wrapped(step, "- ", "  ") for step in data["advice"])]))
    return visible("\n\n".join(blocks))


def write_diagnosis(data: Data, path: str | os.PathLike[str]) -> None:
    headline, _, rest = data["summary"].partition(". ")
    write_page(
        "diagnosis.html",
        path,
        data=data,
        headline=headline.rstrip("."),
        rest=rest,
        batches=count(data["batches"], "batch", "batches"),
        figures=_figures(data),
        verdicts=_VERDICTS,
        layers=_layer_table(data),
        layer_plots=_layer_plots(data),
        batch_size_plots=_batch_size_plots(data),
        conditioning=_conditioning_table(data),
        conditioning_plots=_conditioning_plots(data),
    )


def _figures(data: Data) -> list[tuple[str, str, str, str]]:
    figures = [("Gap", percent(data["gap"]), "between the two outputs", "")]
    if data["mean_tid"] is not None:
        figures.append(("Mean TID", percent(data["mean_tid"]), "averaged over layers", ""))
        figures.append(("Variance TID", percent(data["var_tid"]), "averaged over layers", ""))
    if data["loss"] is not None:
        figures.append(("Eval loss", f"{data['loss']:.4g}", "on running statistics", ""))
        figures.append(("Training-mode loss", f"{data['loss_batch_stats']:.4g}", "with dropout off", ""))
    return figures


def _layer_table(data: Data) -> Table:
    shares = any(layer["gap_share"] is not None for layer in data["layers"].values())
    rows = []
    for name, layer in data["layers"].items():
        tids = (
            ["frozen", MISSING]
            if layer["frozen"]
            else [percent(layer["mean_tid"]), percent(layer["var_tid"])]
        )
        rows.append([name or layer["kind"], *tids, *[percent(layer["gap_share"])] * shares])
    return Table(["Layer", "Mean TID", "Variance TID", *["Share of gap"] * shares], rows)


def _conditioning_table(data: Data) -> Table:
    rows = [[name, *map(number, numbers.values())] for name, numbers in data["conditioning"].items()]
    return Table(["Layer", "C_max", "C_50%", "C_80%"], rows)


def _batch_size_table(data: Data) -> Table:
    rows = [[f"{p['samples']:.0f}", percent(p["mean_tid"]), percent(p["floor"])] for p in data["batch_sizes"]]
    return Table(
        ["Batch size", f"Mean TID of {data['batch_sizes'][0]['layer']}", "1/sqrt(N)"], rows, text_columns=0
    )


def _weight(layer: Data) -> float:
    return abs(layer["gap_share"] or 0) or (layer["mean_tid"] or 0) + (layer["var_tid"] or 0)


def _shortened(table: Table, weights: list[float]) -> str:
    kept = sorted(sorted(range(len(weights)), key=lambda row: -weights[row])[:_MOST_ROWS])
    text = Table(table.header, [table.rows[row] for row in kept]).plain()
    hidden = len(weights) - len(kept)
    return f"{text}\n... and {count(hidden, 'lesser layer')}; to_html shows all." if hidden else text


def _wrapped(text: str, first: str = "", later: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _series(label: str, rows: Data, key: str) -> Series:
    values = [row[key] if row[key] is not None and math.isfinite(row[key]) else None for row in rows.values()]
    return Series(label, range(1, len(values) + 1), values)


def _layer_plots(data: Data) -> list[Plot]:
    layers, axis = data["layers"], "Layer, in the order of the table"
    tids = [_series("Mean TID", layers, "mean_tid"), _series("Variance TID", layers, "var_tid")]
    plots = [
        Plot(title="TID by layer", series=tids, kind="bar", x_label=axis, percent_y=True),
        Plot(
            title="Share of the gap",
            series=[_series("", layers, "gap_share")],
            kind="bar",
            x_label=axis,
            percent_y=True,
            y_range=_share_range(layers),
        ),
    ]
    return [plot for plot in plots if any(value is not None for value in plot.series[0].y)]


def _share_range(layers: Data) -> tuple[float, float]:
    shares = [0.0, *(layer["gap_share"] or 0.0 for layer in layers.values())]
    return 1.1 * min(shares), 1.1 * max(shares)


def _batch_size_plots(data: Data) -> list[Plot]:
    points = data["batch_sizes"]
    if len(points) < 2:
        return []
    sizes = [point["samples"] for point in points]
    series = [
        Series(f"Mean TID of {points[0]['layer']}", sizes, [point["mean_tid"] for point in points]),
        Series("1/√N, for N independent tokens", sizes, [p["floor"] for p in points], GREY, dashed=True),
    ]
    return [
        Plot(
            title="TID by batch size", series=series, x_label="Samples in a batch", log_x=True, percent_y=True
        )
    ]


def _conditioning_plots(data: Data) -> list[Plot]:
    labels = {"c_max": "C_max", "c_50": "C_50%", "c_80": "C_80%"}
    series = [_series(label, data["conditioning"], key) for key, label in labels.items()]
    if len(data["conditioning"]) < 2 or not any(series[0].y):
        return []
    return [
        Plot(
            title="Conditioning by layer",
            series=series,
            x_label="Layer, in the order of the table",
            log_y=True,
        )
    ]
