"""A study's plan and finished runs, turned into the cells of its table: chosen on validation, then judged."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tidnorm.experiments.reports.scores import Metric, Run, diverged, mean_of, metric_for, verdict
from tidnorm.report.plots import NORM_COLORS, PALETTE
from tidnorm.report.text import NORM_TITLES, PLACEMENT_TITLES

REFERENCE = "ln"


@dataclass(frozen=True)
class Outcome:
    """One norm in one setting, over its seeds."""

    runs: Sequence[Run] = ()  # Empty until every run of the cell has ended.
    choice: Mapping[str, Any] = field(default_factory=dict)
    verdict: str = ""


@dataclass(frozen=True)
class Setting:
    where: Mapping[str, Any]  # The data, the placement and each swept value.
    task: str
    metric: Metric | None  # None until a cell has ended.
    outcomes: Mapping[str, Outcome]

    @property
    def title(self) -> str:
        return describe(self.where)

    def mean(self, column: str, key: str | None = None) -> float | None:
        if self.metric is None or column not in self.outcomes:
            return None
        return mean_of(self.outcomes[column].runs, key or self.metric.key)


def value_text(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return PLACEMENT_TITLES.get(value, value) if name == "placement" else str(value)


def describe(where: Mapping[str, Any]) -> str:
    named = {name: value_text(name, value) for name, value in where.items()}
    return ", ".join(
        text if name in ("data", "placement") else f"{name} {text}" for name, text in named.items()
    )


def run_keys(plan: Mapping[str, Any]) -> Iterator[str]:
    cells = (cell for row in plan["rows"] for cell in row["cells"].values())
    return iter(dict.fromkeys(key for cell in cells for candidate in cell for key in candidate["runs"]))


class Study:
    def __init__(self, plan: Mapping[str, Any], runs: Mapping[str, Run]) -> None:
        self.plan, self.runs = plan, runs
        self.missing = sum(key not in runs for key in run_keys(plan))
        self.titles = {column: NORM_TITLES.get(column, column) for column in plan["columns"]}
        taken = {NORM_COLORS.get(column) for column in self.titles}
        free = [color for color in PALETTE if color not in taken] or list(PALETTE)
        variants = [column for column in self.titles if column not in NORM_COLORS]
        self.colors = NORM_COLORS | {column: free[n % len(free)] for n, column in enumerate(variants)}
        self.settings = [self._setting(row) for row in plan["rows"]]

    @property
    def rivals(self) -> list[str]:
        """The columns that are judged against LayerNorm."""
        return [column for column in self.titles if column != REFERENCE and REFERENCE in self.titles]

    def tally(self, column: str) -> Counter[str]:
        return Counter(found for setting in self.settings if (found := setting.outcomes[column].verdict))

    def _candidates(self, column: str, cell: Sequence[Mapping[str, Any]]) -> list[Outcome]:
        if any(key not in self.runs for candidate in cell for key in candidate["runs"]):
            return []
        suffix = self.plan["columns"][column].get("scored_with")
        return [
            Outcome([_scored_with(self.runs[key], suffix) for key in candidate["runs"]], candidate["choice"])
            for candidate in cell
        ]

    def _setting(self, row: Mapping[str, Any]) -> Setting:
        task = self.plan["data"][row["where"]["data"]]["task"]
        cells = {column: self._candidates(column, cell) for column, cell in row["cells"].items()}
        if (first := cells.get(REFERENCE) or next(filter(None, cells.values()), None)) is None:
            return Setting(row["where"], task, None, dict.fromkeys(cells, Outcome()))
        metric = metric_for(_best(first, Metric(first[0].runs[0]["metric"])).runs)
        outcomes = {column: _best(candidates, metric) for column, candidates in cells.items()}
        for column in self.rivals:
            if (runs := outcomes[column].runs) and (reference := outcomes[REFERENCE].runs):
                outcomes[column] = replace(outcomes[column], verdict=verdict(runs, reference, metric))
        return Setting(row["where"], task, metric, outcomes)


def _scored_with(run: Run, suffix: str | None) -> Run:
    """The run, with another of its scores in place of the eval-mode one."""
    if suffix is None:
        return run
    return {**run, "gap": None, **{key: run.get(f"{key}_{suffix}") for key in ("score", "perplexity")}}


def _best(candidates: Sequence[Outcome], metric: Metric) -> Outcome:
    """The candidate that diverges least, then has the best mean validation score."""

    def rank(candidate: Outcome) -> tuple[int, float]:
        score = mean_of(candidate.runs, metric.valid_key)
        loss = float("inf") if score is None else score if metric.lower_is_better else -score
        return sum(map(diverged, candidate.runs)), loss

    return min(candidates, key=rank, default=Outcome())
