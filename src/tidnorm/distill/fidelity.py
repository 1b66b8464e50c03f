"""How far a distilled model is from its teacher on inputs that it was not trained on."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tidnorm._core.batches import Batch, call
from tidnorm._core.isolation import copy_of
from tidnorm._core.models import dtype_of
from tidnorm._core.outputs import centred
from tidnorm._core.tensors import real_rows
from tidnorm.distill.teacher_student import matched_output
from tidnorm.report.table import Table
from tidnorm.report.text import percent

MaskOf = Callable[[Batch, Tensor], Tensor | None]

_CACHED_ELEMENTS = 2**18
_MEASURES = {
    "kl": "KL from the teacher, in nats",
    "cosine": "1 - cosine to the teacher",
    "error": "Relative error",
}


@dataclass(frozen=True, kw_only=True)
class Fidelity:
    """The distance between two models' outputs.

    Attributes:
        measure: "kl" for logits, "cosine" (one minus it) for features, "error" for a lone number.
        mean: The measure's mean over real tokens, or over examples if the output has no tokens.
        worst: Its mean over the worst example.
        agreement: For logits, the fraction of predictions that are the teacher's.
        error: The relative L2 error of the whole output, logits centred.
    """

    measure: str
    mean: float
    worst: float
    agreement: float | None
    error: float
    examples: int

    @property
    def finite(self) -> bool:
        return math.isfinite(self.mean) and math.isfinite(self.error)


@dataclass(frozen=True, kw_only=True)
class DistillReport:
    """`odd` is the fidelity on each kind of odd input. `overflows` names any with a non-finite output."""

    held_out: Fidelity
    odd: dict[str, Fidelity]
    overflows: list[str]
    norms: list[str]
    steps: int
    tokens: int

    @property
    def summary(self) -> str:
        row = self.held_out
        return f"{_MEASURES[row.measure]}, held out: mean {row.mean:.4f}, worst example {row.worst:.4f}."

    def __str__(self) -> str:
        header = ["inputs", "examples", "mean", "worst"] + ["agreement"] * (
            self.held_out.agreement is not None
        )
        rows = [
            [name, str(row.examples), f"{row.mean:.4f}", f"{row.worst:.4f}", percent(row.agreement)][
                : len(header)
            ]
            for name, row in {"held out": self.held_out, **self.odd}.items()
        ]
        lines = [
            f"Replaced {len(self.norms)} norms in {self.steps:,} steps, on {self.tokens:,} tokens.",
            f"{_MEASURES[self.held_out.measure]}:",
            Table(header, rows).plain(),
        ]
        if self.odd and not self.overflows:
            lines.append("Every output on the odd inputs is finite, in float32 and bfloat16.")
        return "\n".join(lines)


def compare(
    teacher: nn.Module, student: nn.Module, batches: Iterable[Batch], mask_of: MaskOf, logits: bool
) -> Fidelity:
    sums, counts, totals = [], [], torch.zeros(3, dtype=torch.float64)
    for batch in batches:
        theirs, ours = (matched_output(call(model, batch, dtype_of(model))) for model in (teacher, student))
        measure = "error" if theirs.shape[-1] == 1 else "kl" if logits else "cosine"
        for pair in _examples(ours, theirs, mask_of(batch, theirs)):
            rows = max(1, _CACHED_ELEMENTS // theirs.shape[-1])
            pieces = zip(*(side.split(rows) for side in pair), strict=True)
            total = torch.stack([_distances(a, b, measure) for a, b in pieces]).cpu().double().sum(0)
            sums.append(total[0])
            counts.append(len(pair[0]))
            totals += total[1:]
    distances, sizes = torch.stack(sums), torch.tensor(counts)
    agreed, apart, size = totals.tolist()
    if measure == "error":
        distances /= math.sqrt(size / sum(counts)) or 1.0
    return Fidelity(
        measure=measure,
        mean=float(distances.sum() / sizes.sum()),
        worst=float((distances / sizes).max()),
        agreement=agreed / sum(counts) if measure == "kl" else None,
        error=math.sqrt(apart / (size or 1.0)),
        examples=len(counts),
    )


def overflows_in_bf16(model: nn.Module, batches: Mapping[str, Iterable[Batch]]) -> list[str]:
    """The names of the batches on which a bfloat16 copy of the model gives a NaN or an infinity."""
    model = copy_of(model).bfloat16()
    return [
        name
        for name, some in batches.items()
        if not all(matched_output(call(model, batch, torch.bfloat16)).isfinite().all() for batch in some)
    ]


def _examples(ours: Tensor, theirs: Tensor, mask: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    for index in range(len(theirs)):
        real = None if mask is None else mask[index : index + 1]
        if real is None or real.any():
            yield real_rows(ours[index : index + 1], real), real_rows(theirs[index : index + 1], real)


def _distances(ours: Tensor, theirs: Tensor, measure: str) -> Tensor:
    """Sums over rows: the measure, agreeing predictions, the squared error, the teacher's squared size."""
    ours, theirs = ours.float(), theirs.float()
    agreed = ours.new_zeros(())
    if measure == "kl":
        ours, theirs = centred(ours), centred(theirs)
        distance = F.kl_div(ours.log_softmax(-1), theirs.log_softmax(-1), reduction="sum", log_target=True)
        agreed += (ours.argmax(-1) == theirs.argmax(-1)).sum()
    elif measure == "cosine":
        distance = (1 - F.cosine_similarity(ours, theirs, dim=-1)).sum()
    else:
        distance = (ours - theirs).abs().sum()
    return torch.stack([distance.clamp(min=0), agreed, (ours - theirs).square().sum(), theirs.square().sum()])
