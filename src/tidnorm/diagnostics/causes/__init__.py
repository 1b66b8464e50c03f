"""The usual causes of a train/eval gap, each tested by running the model with that cause removed."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tidnorm.diagnostics.cases import Case
from tidnorm.diagnostics.causes.batch_size import check_batch_size, tid_by_batch_size
from tidnorm.diagnostics.causes.blame import gap_shares
from tidnorm.diagnostics.causes.composition import check_composition
from tidnorm.diagnostics.causes.drift import check_drift, check_sharing
from tidnorm.diagnostics.causes.lab import Lab
from tidnorm.diagnostics.causes.leak import check_leak
from tidnorm.diagnostics.causes.padding import check_padding
from tidnorm.diagnostics.causes.position import check_position
from tidnorm.diagnostics.causes.scatter import measure_scatter
from tidnorm.diagnostics.diagnosis import BatchSize, Finding
from tidnorm.diagnostics.sites import Site


@dataclass(frozen=True)
class Investigation:
    findings: list[Finding] = field(default_factory=list)
    shares: dict[Site, float] = field(default_factory=dict)
    batch_sizes: list[BatchSize] = field(default_factory=list)


def investigate(lab: Lab, train_cases: Iterable[Case] | None) -> Investigation:
    findings, batch_sizes = [check_leak(lab)], []
    if any(site.has_tid for site in lab.sites):
        padding = check_padding(lab)
        scatter = measure_scatter(lab, skip_padding=False)
        # The share of padding follows the lengths, so it would otherwise be found a second time as length.
        clean = measure_scatter(lab, skip_padding=True) if padding.found else scatter
        findings += [
            padding,
            *check_composition(lab, clean),
            check_position(lab),
            check_batch_size(lab, clean),
            *check_drift(lab, scatter, train_cases),
            *check_sharing(lab, scatter),
        ]
        batch_sizes = tid_by_batch_size(lab)
    findings.sort(key=lambda finding: (not finding.found, finding.found is None, -(finding.effect or 0)))
    return Investigation(findings, gap_shares(lab), batch_sizes)
