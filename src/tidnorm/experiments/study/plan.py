"""From study files to their distinct runs, and to each table's layout."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from tidnorm._core.errors import InputError
from tidnorm.experiments.presets import settings_for
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.study.sources import Source, find_source, summarise
from tidnorm.experiments.study.spec import READER_OPTIONS, Options, Spec

MAX_RUNS = 100_000


@dataclass(frozen=True)
class Job:
    key: str  # The same for the same settings on the same data, on any machine.
    data: str
    source: Source
    settings: Settings

    @property
    def title(self) -> str:
        """The data, the norm and the seed, with whatever departs from the preset."""
        settings = self.settings
        usual = settings_for(settings.task, settings.preset, placement=settings.placement, save_model=False)
        changed = [
            f"{name} {value}"
            for name, value in settings.identity.items()
            if value != getattr(usual, name) and name not in ("norm", "seed")
        ]
        return ", ".join([self.data, settings.norm, settings.placement, *changed, f"seed {settings.seed}"])

    @property
    def cost(self) -> float:
        """A rough guess, to start the long runs first."""
        settings = self.settings
        layers = settings.layers + 2 * settings.decoder_layers * (settings.task == "translate")
        return (settings.steps or 1000 * (settings.epochs or 1)) * layers * settings.width


def _grid(axes: Mapping[str, list[Any]]) -> Iterator[Options]:
    return (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


class Planner:
    """Collects the runs of several studies. A run that two cells or two studies share is there once."""

    def __init__(self, data_root: Path) -> None:
        self.jobs: dict[str, Job] = {}
        self._data_root = data_root
        self._summaries: dict[Source, dict[str, Any]] = {}

    def add(self, spec: Spec) -> dict[str, Any]:
        """Add a study's runs, the longest first, and return its plan: which runs make up which cell."""
        earlier = set(self.jobs)
        try:
            plan = self._plan(spec)
        except InputError as error:
            raise InputError(f"{spec.path}: {error}") from error
        order = sorted(self.jobs.values(), key=lambda job: 0 if job.key in earlier else 1 / job.cost)
        self.jobs = {job.key: job for job in order}
        return plan

    def _plan(self, spec: Spec) -> dict[str, Any]:
        factors = [spec.data, spec.columns, spec.seeds, *spec.axes.values(), *spec.choices.values()]
        if (size := math.prod(map(len, factors))) > MAX_RUNS:  # type: ignore[arg-type]
            raise InputError(
                f"The grid has {size:,} runs, and the limit is {MAX_RUNS:,}. Sweep fewer values."
            )
        swept = [name for name, values in spec.axes.items() if len(values) > 1 or name == "placement"]
        data, rows = {}, []
        for name, options in spec.data.items():
            source = find_source(name, options, self._data_root)
            if source not in self._summaries:
                self._summaries[source] = summarise(source)
            label = Path(name).name if Path(name).is_absolute() else name
            label = name if label in data else label
            data[label] = self._summaries[source]
            own = {key: value for key, value in options.items() if key not in READER_OPTIONS}
            if clash := [key for key in own if key in (*swept, "norm")]:
                raise InputError(
                    f"[per_data.{name}] sets {clash[0]}, which the table varies. Remove it there."
                )
            for point in _grid(spec.axes):
                cells = {
                    column: self._candidates(spec, label, source, point | own | settings)
                    for column, settings in spec.columns.items()
                }
                rows.append(
                    {"where": {"data": label} | {axis: point[axis] for axis in swept}, "cells": cells}
                )
        return {
            "title": spec.title,
            "description": spec.description,
            "plots": spec.plots,
            "seeds": spec.seeds,
            "columns": spec.columns,
            "data": data,
            "rows": rows,
        }

    def _candidates(self, spec: Spec, data: str, source: Source, options: Options) -> list[dict[str, Any]]:
        """A cell's runs, for each way to make the choices that matter to its norm."""
        options = dict(options)
        if options.pop("scored_with", None) == "recalibrated":
            options["recalibrate"] = True
        found: dict[tuple[str, ...], Options] = {}
        for choice in _grid({name: values for name, values in spec.choices.items() if name not in options}):
            keys = tuple(self._job(data, source, options | choice | {"seed": seed}) for seed in spec.seeds)
            same = found.get(keys, choice)
            found[keys] = {name: value for name, value in same.items() if choice[name] == value}
        return [{"choice": choice if len(found) > 1 else {}, "runs": keys} for keys, choice in found.items()]

    def _job(self, data: str, source: Source, options: Options) -> str:
        summary = self._summaries[source]
        if refused := [name for name in ("task", "save_model") if options.get(name)]:
            raise InputError(f"{refused[0]} cannot be set here. Use `tidnorm compare` for such a run.")
        options["save_model"] = False
        settings = settings_for(summary["task"], **options)
        identity = settings.identity
        digest = hashlib.sha256(
            json.dumps([summary["digest"], identity], sort_keys=True).encode()
        ).hexdigest()
        key = f"{settings.task}-{settings.norm}-{digest[:16]}"
        self.jobs.setdefault(key, Job(key, data, source, settings))
        return key
