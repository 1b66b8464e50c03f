"""Which layers cause the gap: switch them from eval mode to training one by one, front to back.

Each switch happens on the input that the layer has in training, so it shows that layer's own error and not
those handed down to it. The steps add up to the whole difference, and each is projected on it.
"""

from torch import Tensor

from tidnorm.diagnose.calls import Mode
from tidnorm.diagnose.cases import Case
from tidnorm.diagnose.causes.ablation import Ablation
from tidnorm.diagnose.norms import NormLayer

_PASSES = 64  # Deep models get fewer batches, though two at least.


def gap_shares(ablation: Ablation) -> dict[NormLayer, float]:
    def switched(case: Case, count: int) -> Tensor:
        first = set(ablation.norms[:count])
        output = ablation.output(case, lambda call: Mode.TRAINING if call.norm in first else Mode.EVAL)
        return output.centred(output.rows().nan_to_num(0, 0, 0))

    parts = [0.0] * len(ablation.norms)
    for case in ablation.cases[: max(2, _PASSES // len(ablation.norms))]:
        previous = switched(case, 0)
        whole = switched(case, len(ablation.norms)) - previous
        for index in range(len(ablation.norms)):
            current = switched(case, index + 1)
            parts[index] += float(((current - previous) * whole).sum())
            previous = current
    total = sum(parts)
    return {norm: part / total for norm, part in zip(ablation.norms, parts, strict=True)} if total > 0 else {}
