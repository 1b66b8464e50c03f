"""Which layers cause the gap: switch them from eval mode to training one by one, front to back.

Each switch happens on the input that the layer has in training, so it shows that layer's own error and not
those handed down to it. The steps add up to the whole difference, and each is projected on it.
"""

from torch import Tensor

from tidnorm.diagnostics.cases import Case
from tidnorm.diagnostics.causes.lab import Lab
from tidnorm.diagnostics.sites import Site
from tidnorm.diagnostics.visits import Mode

_PASSES = 64  # Deep models get fewer batches, though two at least.


def gap_shares(lab: Lab) -> dict[Site, float]:
    def switched(case: Case, count: int) -> Tensor:
        first = set(lab.sites[:count])
        output = lab.output(case, lambda visit: Mode.TRAINING if visit.site in first else Mode.EVAL)
        return output.centred(output.rows().nan_to_num(0, 0, 0))

    parts = [0.0] * len(lab.sites)
    for case in lab.cases[: max(2, _PASSES // len(lab.sites))]:
        previous = switched(case, 0)
        whole = switched(case, len(lab.sites)) - previous
        for index in range(len(lab.sites)):
            current = switched(case, index + 1)
            parts[index] += float(((current - previous) * whole).sum())
            previous = current
    total = sum(parts)
    return {site: part / total for site, part in zip(lab.sites, parts, strict=True)} if total > 0 else {}
