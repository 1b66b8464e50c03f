"""The usual causes of a train/eval gap, each tested by running the model with that cause removed."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tidnorm.diagnose.cases import Case
from tidnorm.diagnose.causes.ablation import Ablation
from tidnorm.diagnose.causes.batch_size import check_batch_size, tid_by_batch_size
from tidnorm.diagnose.causes.blame import gap_shares
from tidnorm.diagnose.causes.composition import check_composition
from tidnorm.diagnose.causes.drift import check_drift, check_sharing
from tidnorm.diagnose.causes.leak import check_leak
from tidnorm.diagnose.causes.padding import check_padding
from tidnorm.diagnose.causes.position import check_position
from tidnorm.diagnose.causes.scatter import measure_scatter
from tidnorm.diagnose.diagnosis import BatchSize, Finding
from tidnorm.diagnose.norms import NormLayer


@dataclass(frozen=True)
class Investigation:
    findings: list[Finding] = field(default_factory=list)
    shares: dict[NormLayer, float] = field(default_factory=dict)
    batch_sizes: list[BatchSize] = field(default_factory=list)


def investigate(ablation: Ablation, train_cases: Iterable[Case] | None) -> Investigation:
    findings, batch_sizes = [check_leak(ablation)], []
    if any(norm.has_tid for norm in ablation.norms):
        padding = check_padding(ablation)
        scatter = measure_scatter(ablation, skip_padding=False)
        # The share of padding follows the lengths, so it would otherwise be found a second time as length.
        clean = measure_scatter(ablation, skip_padding=True) if padding.found else scatter
        findings += [
            padding,
            *check_composition(ablation, clean),
            check_position(ablation),
            check_batch_size(ablation, clean),
            *check_drift(ablation, scatter, train_cases),
            *check_sharing(ablation, scatter),
        ]
        batch_sizes = tid_by_batch_size(ablation)
    findings.sort(key=lambda finding: (not finding.found, finding.found is None, -(finding.effect or 0)))
    return Investigation(findings, gap_shares(ablation), batch_sizes)
