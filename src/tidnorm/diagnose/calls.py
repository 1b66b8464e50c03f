"""One call of one norm, and the ways of normalising it that the diagnosis tries."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import torch
from torch import Tensor

from tidnorm import kernels
from tidnorm._core.tensors import widened
from tidnorm.diagnose.cases import Case
from tidnorm.diagnose.norms import NormLayer
from tidnorm.diagnose.statistics import Statistics


@dataclass(eq=False)
class NormCall:
    norm: NormLayer
    turn: int  # A norm may be called several times in a pass.
    x: Tensor  # Channels last.
    mask: Tensor | None  # The mask that the layer itself uses.
    case: Case
    sequence_first: bool
    find_padding: Callable[["NormCall"], Tensor | None]

    @property
    def key(self) -> tuple[NormLayer, int]:
        return self.norm, self.turn

    @cached_property
    def statistics(self) -> Statistics:
        """As the layer computes them in training."""
        return statistics_of(self.x, self.mask)

    @cached_property
    def real(self) -> Tensor | None:
        """The real tokens, whether or not the layer knows them. None if all are."""
        real = self.find_padding(self) if self.mask is None else self.mask
        return None if real is None or real.all() else real

    @cached_property
    def count(self) -> int:
        """The number of tokens in `statistics`."""
        return self.x.shape[:-1].numel() if self.mask is None else int(self.mask.sum())

    @property
    def sample_axis(self) -> int:
        return int(self.sequence_first and self.x.ndim == 3 and not self.norm.stock)


class Mode(Enum):
    TRAINING = auto()
    EVAL = auto()


# Says how a live norm works on one call: in one of its own modes, or on the statistics given.
Intervention = Callable[[NormCall], Mode | Statistics]


def as_in_training(call: NormCall) -> Mode:
    return Mode.TRAINING


def as_in_eval(call: NormCall) -> Mode:
    return Mode.EVAL


def statistics_of(x: Tensor, mask: Tensor | None) -> Statistics:
    if x.requires_grad:
        rows = x.flatten(0, -2) if mask is None else x[mask]
        var, mean = torch.var_mean(widened(rows), dim=0, correction=0)
        return Statistics(mean, var)
    if mask is None:
        # Stock BN's own reduction. It reads either layout in place, several times faster than `var_mean`.
        dense = x.reshape(-1, x.shape[-1]) if x.stride(-1) == 1 else x.movedim(-1, 1)
        return Statistics(*torch.batch_norm_update_stats(widened(dense), None, None, 0.0))
    moments = kernels.moments(x, mask)
    return Statistics(moments.mean, moments.var)
