"""How a user would judge an output: by its label, entities, answer span, ranking, transcript or direction.

A task turns one example's real rows, the student's and the teacher's, into a `Tally`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tidnorm._core.huggingface import models as huggingface
from tidnorm._core.outputs import centred
from tidnorm.distill.outputs import LOGITS, SPAN

_LONGEST_ANSWER = 30  # In tokens.


class Tally(NamedTuple):
    """Sums that add up over examples, in pairs of a part and its whole."""

    distance: float
    rows: float
    agreed: float
    decisions: float
    lost: float
    at_stake: float
    squared_error: float
    squared_size: float


class Task(NamedTuple):
    name: str
    measure: str
    tally: Callable[[Tensor, Tensor], Tally]


def task_of(model: nn.Module, name: str, output: Tensor, has_vocabulary: bool) -> Task:
    if name == SPAN:
        return Task("answer span", "kl", _span)
    if output.shape[-1] == 1:
        return Task("ranking", "error", _score)
    classes = output.shape[1:] == (getattr(model, "num_classes", None),)  # As timm's models say.
    if not (name.endswith(LOGITS) or has_vocabulary or classes) or huggingface.regresses(model):
        return Task("embedding", "cosine", _features)
    if huggingface.setting(model, "problem_type") == "multi_label_classification":
        return Task("labels", "kl", _labels)
    if output.ndim > 2 and (outside := huggingface.outside_label(model)) is not None:
        return Task("entity", "kl", lambda ours, theirs: _label(ours, theirs, outside))
    return Task("label" if output.ndim == 2 else "token", "kl", _label)


def _squares(ours: Tensor, theirs: Tensor) -> tuple[float, float]:
    return float((ours - theirs).square().sum()), float(theirs.square().sum())


def _label(ours: Tensor, theirs: Tensor, outside: int | None = None) -> Tally:
    """What is lost is the teacher's probability of its choice, less that of the student's choice.

    So a coin toss that falls the other way costs nothing. Rows that both call `outside` are no decisions.
    """
    own, best = ours.argmax(-1, keepdim=True), theirs.argmax(-1, keepdim=True)
    target = theirs.log_softmax(-1)
    kl = F.kl_div(ours.log_softmax(-1), target, reduction="sum", log_target=True)
    counted = (
        (own != outside) | (best != outside)
        if outside is not None
        else torch.ones_like(own, dtype=torch.bool)
    )
    at_stake, got = (float(target.gather(-1, choice).exp()[counted].sum()) for choice in (best, own))
    decisions = int((own == best)[counted].sum()), int(counted.sum())
    squares = _squares(centred(ours), centred(theirs))
    return Tally(float(kl.clamp(min=0)), len(ours), *decisions, at_stake - got, at_stake, *squares)


def _labels(ours: Tensor, theirs: Tensor) -> Tally:
    """Each label is a choice between itself and nothing."""
    ours, theirs = (F.pad(logits.reshape(-1, 1), (0, 1)) for logits in (ours, theirs))
    return _label(ours, theirs, outside=1)


def spans(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From each token's start and end logit: the first token, last token and logit of each short span."""
    starts, ends = torch.triu_indices(len(logits), len(logits), device=logits.device)
    short = ends - starts < _LONGEST_ANSWER
    return starts[short], ends[short], logits[starts[short], 0] + logits[ends[short], 1]


def _span(ours: Tensor, theirs: Tensor) -> Tally:
    """A span is worth the F1 in tokens that the teacher expects of it, so a near miss costs little."""
    (starts, ends, own), target = spans(ours), spans(theirs)[2]

    def worth(choice: Tensor) -> float:
        shared = (ends.minimum(ends[choice]) - starts.maximum(starts[choice]) + 1).clamp(min=0)
        f1 = 2 * shared / (ends - starts + ends[choice] - starts[choice] + 2)
        return float(target.softmax(0) @ f1)

    at_stake = worth(target.argmax())
    return _label(own[None], target[None])._replace(lost=at_stake - worth(own.argmax()), at_stake=at_stake)


def _features(ours: Tensor, theirs: Tensor) -> Tally:
    """Agreement is the cosine of the mean row. What is lost is 1 - cosine, or more if the size is wrong."""
    distances = (1 - F.cosine_similarity(ours, theirs, dim=-1)).clamp(min=0)
    errors = (ours - theirs).square().sum(-1) / (2 * theirs.square().sum(-1)).clamp(min=1e-30)
    pooled = float(F.cosine_similarity(ours.mean(0), theirs.mean(0), dim=0))
    lost = float(errors.maximum(distances).clamp(max=2).sum())
    return Tally(float(distances.sum()), len(ours), pooled, 1, lost, len(ours), *_squares(ours, theirs))


def _score(ours: Tensor, theirs: Tensor) -> Tally:
    """Its agreement and what is lost follow from all the examples together."""
    return Tally(float((ours - theirs).abs().sum()), len(ours), 0, 0, 0, 0, *_squares(ours, theirs))


def ranked_alike(ours: Tensor, theirs: Tensor, most: int = 2000) -> float:
    """The share of pairs that two sets of scores put in the same order."""
    ours, theirs = ((x.flatten()[:most, None] - x.flatten()[:most]).sign() for x in (ours, theirs))
    return float((ours == theirs)[theirs != 0].float().mean()) if theirs.any() else 1.0


def edit_distance(ours: Sequence[object], theirs: Sequence[object]) -> int:
    row = list(range(len(theirs) + 1))
    for count, item in enumerate(ours, 1):
        above, row = row, [count]
        for place, other in enumerate(theirs):
            row.append(min(above[place] + (item != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]
