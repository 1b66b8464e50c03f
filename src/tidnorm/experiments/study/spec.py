"""A study file, read and checked."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tidnorm._core.errors import InputError
from tidnorm.experiments.presets import DEFAULT_NORMS
from tidnorm.experiments.reports.study_plots import PLOTS
from tidnorm.formats.text import read_text

BUILT_IN_DATA = "docstrings"
READER_OPTIONS = ("path", "task", "text_column", "label_column", "source", "target")
SCORED_WITH = ("recalibrated", "batch_stats")
MAX_SEEDS = 1000
_PLURALS = {"norms": "norm", "placements": "placement", "seeds": "seed"}

Options = dict[str, Any]


@dataclass(frozen=True)
class Spec:
    path: Path
    title: str
    description: str
    data: dict[str, Options]  # By name: the reader's options, and settings for this data alone.
    columns: dict[str, Options]  # By name: the norms and variants to compare.
    axes: dict[str, list[Any]]  # Every other setting. One that is not swept has one value.
    choices: dict[str, list[Any]]  # Chosen on validation, for each cell of the table.
    seeds: list[int]
    plots: list[str]

    @property
    def name(self) -> str:
        return self.path.stem


def read_spec(path: Path, assignments: Sequence[str] = ()) -> Spec:
    """Read a study file. Each of `assignments`, like `steps=20`, replaces one of its top-level entries."""
    text = read_text(path)
    try:
        entries = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if isinstance(entries.get("seeds"), int) and "seed" in entries:
        raise InputError(f"{path} sets both seed and seeds. Keep one.")
    try:
        return _spec(path, _singular(entries) | _singular(dict(map(_assignment, assignments))))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set takes NAME=VALUE, not {text!r}.")
    try:
        return name, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:  # The shell has taken the quotes.
        return name, value


def _singular(entries: Options) -> Options:
    """Accept the names of `compare`'s options too. As there, `seeds` may be a count."""
    if twice := [plural for plural, name in _PLURALS.items() if plural in entries and name in entries]:
        raise InputError(f"Both {twice[0]} and {_PLURALS[twice[0]]} are set. Keep one.")
    if type(count := entries.get("seeds")) is int:
        if not 1 <= count <= MAX_SEEDS:
            raise InputError(f"seeds must be from 1 to {MAX_SEEDS}, not {count}.")
        entries = entries | {"seeds": list(range(count))}
    return {_PLURALS.get(name, name): value for name, value in entries.items()}


def _values(name: str, entry: Any, kind: type | tuple[type, ...] = (str, int, float)) -> list[Any]:
    values = entry if isinstance(entry, list) else [entry]
    if not values or not all(isinstance(value, kind) for value in values):
        wanted = "a name" if kind is str else "a whole number" if kind is int else "a value"
        raise InputError(f"{name} must be {wanted} or a list of them, not {entry!r}.")
    return list(dict.fromkeys(values))


def _section(name: str, entry: Any) -> Options:
    if not isinstance(entry, dict):
        raise InputError(f"{name} must be a section, [{name}], not {entry!r}.")
    return entry


def _subsections(entries: Options, name: str) -> dict[str, Options]:
    sections = _section(name, entries.pop(name, {}))
    for key, section in sections.items():
        for setting, value in _section(f"{name}.{key}", section).items():
            if isinstance(value, list | dict) or setting == "seed":
                raise InputError(
                    f"[{name}.{key}] cannot sweep or seed: set {setting} at the top of the file."
                )
    return sections


def _spec(path: Path, entries: Options) -> Spec:
    variants, per_data = _subsections(entries, "variants"), _subsections(entries, "per_data")
    shared = {name: entries.pop(name) for name in READER_OPTIONS[1:] if name in entries}
    names = _values("data", entries.pop("data", BUILT_IN_DATA), str)
    if unknown := [name for name in per_data if name not in names]:
        raise InputError(
            f"[per_data.{unknown[0]}] is about data that the study does not list. Add it to data."
        )

    norms = _values("norm", entries.pop("norm", "ln" if variants else DEFAULT_NORMS), str)
    for name, variant in variants.items():
        if "norm" not in variant or name in norms:
            raise InputError(f"[variants.{name}] needs a norm, and a name that is not in the list of norms.")
        if variant.get("scored_with", SCORED_WITH[0]) not in SCORED_WITH:
            raise InputError(f"scored_with in [variants.{name}] must be {' or '.join(SCORED_WITH)}.")

    plots = _values("plots", entries.pop("plots", "scores"), str)
    if unknown := [name for name in plots if name not in PLOTS]:
        raise InputError(f"Unknown plot {unknown[0]!r}. Choose from {', '.join(PLOTS)}.")
    choices = {
        name: _values(name, entry) for name, entry in _section("choose", entries.pop("choose", {})).items()
    }
    if clash := [name for name in choices if name in entries or name in ("seed", "norm", "task")]:
        raise InputError(f"{clash[0]} cannot be in [choose]: the top of the file decides it.")
    return Spec(
        path=path,
        title=str(entries.pop("title", path.stem)),
        description=str(entries.pop("description", "")),
        data={name: shared | per_data.get(name, {}) for name in names},
        columns={norm: {"norm": norm} for norm in norms} | variants,
        seeds=_values("seeds", entries.pop("seed", [0, 1]), int),
        axes={name: _values(name, entry) for name, entry in ({"placement": "post"} | entries).items()},
        choices=choices,
        plots=plots,
    )
