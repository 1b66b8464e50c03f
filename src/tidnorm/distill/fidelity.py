"""How far a distilled model is from its teacher on inputs that it was not trained on."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch, call
from tidnorm._core.huggingface import answers
from tidnorm._core.huggingface import models as huggingface
from tidnorm._core.isolation import copy_of
from tidnorm._core.models import dtype_of
from tidnorm._core.tensors import real_rows
from tidnorm.distill.tasks import Tally, Task, edit_distance, ranked_alike, task_of
from tidnorm.distill.teacher_student import TeacherStudent

_CACHED_ELEMENTS = 2**18


@dataclass(frozen=True, kw_only=True)
class Fidelity:
    """The distance between two models in one of their outputs.

    Attributes:
        task: What the output is taken for, such as "label", "entity", "answer span" or "embedding".
        measure: "kl" for logits, "cosine" (one minus it) for features, "error" for a lone number.
        mean: The measure's mean over real tokens, or over examples if the output has no tokens.
        worst: Its mean over the worst example.
        agreement: The share of the task's decisions that are the teacher's. For embeddings, their cosine.
        lost: The share of the teacher's quality that is lost, which `tolerance` limits.
        error: The relative L2 error of the whole output, logits centred.
        largest: The student's largest value over the teacher's.
    """

    task: str
    measure: str
    mean: float
    worst: float
    agreement: float
    lost: float
    error: float
    largest: float
    examples: int

    @property
    def finite(self) -> bool:
        return math.isfinite(self.mean) and math.isfinite(self.error)


def compare(
    teacher: nn.Module, student: nn.Module, batches: Iterable[Batch], pair: TeacherStudent
) -> dict[str, Fidelity]:
    """For each output. `pair` knows how to read those, and their masks."""
    meters: dict[str, _Meter] = {}
    for batch in batches:
        theirs, ours = (pair.read(call(model, batch, dtype_of(model)), batch) for model in (teacher, student))
        trace = pair.study(batch)
        for number, (name, output) in enumerate(theirs.items()):
            if name not in meters:
                meters[name] = _Meter(task_of(teacher, name, output, pair.has_vocabulary and not number))
            meters[name].add(ours[name], output, trace.mask_for(output, name))
    return {name: meter.result() for name, meter in meters.items()}


class _Meter:
    def __init__(self, task: Task) -> None:
        self._task, self._tallies, self._largest = task, list[Tensor](), torch.zeros(2)
        self._scores: list[Tensor] = []

    def add(self, ours: Tensor, theirs: Tensor, mask: Tensor | None) -> None:
        for both in _examples(ours, theirs, mask):
            rows = (
                max(1, _CACHED_ELEMENTS // theirs.shape[-1]) if self._task.name == "token" else len(both[0])
            )
            pieces = zip(*(side.split(rows) for side in both), strict=True)
            tallies = [self._task.tally(a.float(), b.float()) for a, b in pieces]
            self._tallies.append(torch.tensor(tallies, dtype=torch.float64).sum(0))
            self._largest = self._largest.maximum(torch.stack([x.abs().max() for x in both]).float().cpu())
            if self._task.measure == "error":
                self._scores.append(torch.stack(both).float().cpu())

    def result(self) -> Fidelity:
        each = torch.stack(self._tallies)
        total = Tally(*each.sum(0).tolist())
        error = math.sqrt(total.squared_error / (total.squared_size or 1.0))
        agreement = total.agreed / total.decisions if total.decisions else 1.0
        unit, lost = 1.0, max(total.lost, 0.0) / (total.at_stake or 1.0)
        if self._scores:
            agreement = ranked_alike(*torch.cat(self._scores, 1))
            unit, lost = math.sqrt(total.squared_size / total.rows) or 1.0, max(1 - agreement, error**2 / 2)
        elif self._task.name == "token":  # Words are sampled too, so more than the likeliest counts.
            lost = max(lost, 1 - math.exp(-total.distance / total.rows / 2))
        return Fidelity(
            task=self._task.name,
            measure=self._task.measure,
            mean=total.distance / total.rows / unit,
            worst=float((each[:, 0] / each[:, 1]).max()) / unit,
            agreement=agreement,
            lost=lost,
            error=error,
            largest=float(self._largest[0] / self._largest[1].clamp(min=1e-30)),
            examples=len(each),
        )


def by_transcripts(
    logits: Fidelity, teacher: nn.Module, student: nn.Module, batches: Iterable[Any]
) -> Fidelity:
    """Judge a speech model by what it writes unaided: what is lost is its error rate in tokens."""
    errors = length = 0
    for batch in batches:
        for ours, theirs in zip(_transcripts(student, batch), _transcripts(teacher, batch), strict=True):
            errors, length = errors + edit_distance(ours, theirs), length + len(theirs)
    rate = errors / max(1, length)
    return replace(logits, task="transcript", agreement=max(0.0, 1 - rate), lost=rate)


def _transcripts(model: nn.Module, batch: Any) -> list[list[int]]:
    if huggingface.generates(model):
        rows = list(answers.greedy(model, batch))
    else:
        rows = [row.unique_consecutive() for row in call(model, batch, dtype_of(model)).logits.argmax(-1)]
    return [row[row != huggingface.padding_id(model)].tolist() for row in rows]  # CTC's blank is that too.


def overflows_in_bf16(
    model: nn.Module, batches: Mapping[str, Iterable[Batch]], pair: TeacherStudent
) -> list[str]:
    """The names of the batches on which a bfloat16 copy of the model gives a NaN or an infinity."""
    model = copy_of(model).bfloat16()

    def is_finite(batch: Batch) -> bool:
        return all(x.isfinite().all() for x in pair.read(call(model, batch, torch.bfloat16), batch).values())

    return [name for name, some in batches.items() if not all(map(is_finite, some))]


def _examples(ours: Tensor, theirs: Tensor, mask: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    for index in range(len(theirs)):
        real = None if mask is None else mask[index : index + 1]
        if real is None or real.any():
            yield real_rows(ours[index : index + 1], real), real_rows(theirs[index : index + 1], real)
