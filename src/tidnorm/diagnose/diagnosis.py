"""The result of `diagnose`."""

import os
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from tidnorm.diagnose.conditioning import Conditioning
from tidnorm.report.diagnosis import diagnosis_text, write_diagnosis


@dataclass(frozen=True, kw_only=True)
class LayerDiagnosis:
    """One batch norm. It has no TID if it is frozen, was never called, or keeps no mean.

    `gap_share` is its part of the gap. The shares add up to 1, and a layer that undoes part of another's
    error has a negative one.
    """

    kind: str
    frozen: bool
    mean_tid: float | None
    var_tid: float | None
    gap_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The outcome of testing one cause.

    `found` is None if the cause cannot be tested on this model and data. `effect` is how far the cause
    moves the output, on the scale of the gap.
    """

    name: str
    title: str
    found: bool | None
    effect: float | None
    evidence: str


@dataclass(frozen=True, kw_only=True)
class BatchSize:
    """A layer's mean TID at one batch size, beside the `1 / sqrt(N)` of N independent tokens."""

    layer: str
    samples: float
    mean_tid: float
    floor: float


@dataclass(frozen=True, kw_only=True, repr=False)
class Diagnosis:
    """How a model differs between training and eval mode, why, and what to do. Print it to read it.

    TID and the gap are fractions. `loss` is in eval mode and `loss_batch_stats` with the norms as in
    training; both are means over batches, or None without a loss.
    """

    gap: float
    loss: float | None
    loss_batch_stats: float | None
    batches: int
    layers: dict[str, LayerDiagnosis]
    summary: str
    advice: list[str]
    notes: list[str]
    findings: list[Finding] = field(default_factory=list)
    batch_sizes: list[BatchSize] = field(default_factory=list)
    conditioning: dict[str, Conditioning] = field(default_factory=dict)

    @property
    def causes(self) -> list[str]:
        """The names of the causes that were found, largest effect first."""
        return [finding.name for finding in self.findings if finding.found]

    @property
    def mean_tid(self) -> float | None:
        """The mean over the layers that have one."""
        return _mean([layer.mean_tid for layer in self.layers.values()])

    @property
    def var_tid(self) -> float | None:
        return _mean([layer.var_tid for layer in self.layers.values()])

    def to_dict(self) -> dict[str, Any]:
        """Everything, as plain data."""
        conditioning = {name: numbers._asdict() for name, numbers in self.conditioning.items()}
        derived = {"causes": self.causes, "mean_tid": self.mean_tid, "var_tid": self.var_tid}
        return {"version": 1} | asdict(self) | derived | {"conditioning": conditioning}

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, replacing any file at `path`."""
        write_diagnosis(self.to_dict(), path)

    def __repr__(self) -> str:
        return diagnosis_text(self.to_dict())


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
