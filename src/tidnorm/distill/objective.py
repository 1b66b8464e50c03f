"""How far the student is from the teacher on one batch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tidnorm._core.batches import Batch
from tidnorm._core.errors import TidnormError
from tidnorm._core.tensors import real_rows
from tidnorm.distill.linear import matrix
from tidnorm.distill.recipe import Recipe
from tidnorm.distill.teacher_student import TeacherStudent, Trace

_SAMPLED_WORDS = 4096
_PROPOSING_TOKENS = 128
_SMALLEST_TERM = 1e-8


class Objective(nn.Module):
    """Three terms, each divided by its recent size, so that their weights hold for any model.

    They compare every norm's output, the features that the head reads, and the output itself.
    """

    sizes: Tensor

    def __init__(self, pair: TeacherStudent, recipe: Recipe) -> None:
        super().__init__()
        self._pair = pair
        hidden = recipe.hidden_weight_if_pooled if pair.pools else recipe.hidden_weight
        self._weights = [hidden, 1.0, recipe.kl_weight if pair.has_vocabulary else recipe.output_weight]
        if pair.head is not None and pair.has_vocabulary:
            self._words = matrix(pair.head).to(pair.dtype)
        self.register_buffer("sizes", torch.zeros(3, device=pair.device))

    def forward(self, batch: Batch, step: int) -> tuple[Tensor, int]:
        """The loss, and the number of tokens that it covers."""
        teacher, student = self._pair.teach(batch), self._pair.study(batch)
        if [call.name for call in teacher.norms] != [call.name for call in student.norms]:
            raise TidnormError(
                "Which norms this model calls depends on its activations, as in a mixture of experts with "
                "norms inside, so the student's cannot be matched to the teacher's."
            )
        hidden = [
            weighted_error(ours.y, theirs.y, self._pair.stand_ins[ours.name].error_weights, ours.mask)
            for ours, theirs in zip(student.norms, teacher.norms, strict=True)
        ]
        terms = torch.stack([torch.stack(hidden).mean(), *self._final_terms(student, teacher, step)])
        with torch.no_grad():
            recent = torch.where(self.sizes > 0, self.sizes.lerp(terms.minimum(3 * self.sizes), 0.05), terms)
            self.sizes.copy_(torch.where(terms.isfinite(), recent, self.sizes))
        relative = terms / self.sizes.clamp(min=_SMALLEST_TERM)
        return relative @ terms.new_tensor(self._weights), student.tokens

    def _final_terms(self, student: Trace, teacher: Trace, step: int) -> tuple[Tensor, Tensor]:
        if student.features is None or teacher.features is None:
            by_row, by_example = list[Tensor](), []
            for name, output in student.outputs.items():
                ours, theirs, mask = (
                    output.float(),
                    teacher.outputs[name].float(),
                    student.mask_for(output, name),
                )
                by_example.append(_relative_error(_pooled(ours, mask), _pooled(theirs, mask)))
                if ours.ndim > 2 or not by_row:
                    by_row.append(_standardised_error(real_rows(ours, mask), real_rows(theirs, mask)))
            return torch.stack(by_row).mean(), torch.stack(by_example).mean()
        mask = student.mask_for(student.features)
        ours, theirs = real_rows(student.features, mask).float(), real_rows(teacher.features, mask).float()
        if student.logits is None or teacher.logits is None:
            return _standardised_error(ours, theirs), self._sampled_kl(ours, theirs, step)
        outputs = (real_rows(trace, mask).float() for trace in (student.logits, teacher.logits))
        return _standardised_error(ours, theirs), _relative_error(*outputs)

    def _sampled_kl(self, ours: Tensor, theirs: Tensor, step: int) -> Tensor:
        """KL over the words that the teacher expects in this batch, and a weighted sample of the others."""
        head: Any = self._pair.head
        words = matrix(head)
        bias = torch.zeros_like(words[:, 0]) if head.bias is None else head.bias
        # Most of a logit is the same for every token. Keeping that part in float32 leaves bf16 the rest.
        mean = theirs.mean(0)
        bias = bias + words @ mean
        bias = bias - bias.max()
        ours, theirs = ours - mean, theirs - mean
        with self._pair.autocast():
            some = F.linear(theirs[:: max(1, len(theirs) // _PROPOSING_TOKENS)], self._words)
        proposal = (some + bias).softmax(-1).mean(0).sqrt()
        chances = (proposal * (_SAMPLED_WORDS / proposal.sum())).clamp(max=1)
        draws = torch.rand(len(chances), generator=torch.Generator().manual_seed(step)).to(chances)
        chosen = (draws < chances).nonzero()[:, 0]
        words, bias = self._words[chosen], bias[chosen] - chances[chosen].log()
        with self._pair.autocast():
            logits, change = F.linear(theirs, words), F.linear(ours - theirs, words)
        target = (logits + bias).log_softmax(-1)
        divergence = F.kl_div((target + change).log_softmax(-1), target, reduction="none", log_target=True)
        return _softened(divergence.sum(-1).clamp(min=0), None)


def weighted_error(ours: Tensor, theirs: Tensor, weights: Tensor, mask: Tensor | None = None) -> Tensor:
    return _softened(F.mse_loss(ours.float(), theirs.float(), reduction="none") @ weights, mask)


def _softened(errors: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over real rows, with the few that blow up kept from swamping the rest."""
    return (errors if mask is None else errors[mask]).log1p().mean()


def _standardised_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Channels count alike, or GPT-2's few huge ones would be all that is learned."""
    sizes = theirs.square().mean(0)
    weights = 1 / (sizes + sizes.mean().minimum(4 * sizes.quantile(0.75)) + 1e-12)
    return weighted_error(ours, theirs, weights / (sizes @ weights + 1e-12))


def _relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    sizes = theirs.square().sum(-1)
    return _softened((ours - theirs).square().sum(-1) / ((sizes + sizes.mean()) / 2 + 1e-12), None)


def _pooled(states: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over the second axis, which is how sequences of features are most often read."""
    if states.ndim != 3 or mask is None:
        return states.mean(1) if states.ndim == 3 else states
    return torch.where(mask[..., None], states, 0).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
