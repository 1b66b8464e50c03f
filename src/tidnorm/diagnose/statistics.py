"""Per-channel statistics and the Training Inference Discrepancy (TID) between two sets of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Statistics(NamedTuple):
    """A mean and a biased variance, with the channels last."""

    mean: Tensor
    var: Tensor


class TID(NamedTuple):
    """How far a batch's mean and deviation lie from the running ones, relative to the running deviation."""

    mean_tid: float
    var_tid: float


def discrepancy(batch: Statistics, running: Statistics, eps: float) -> Tensor:
    """Mean TID and variance TID, stacked on a new last axis that replaces the channels."""
    deviation = (running.var + eps).sqrt()
    offsets = torch.stack((batch.mean - running.mean, (batch.var + eps).sqrt() - deviation), dim=-2)
    return offsets.norm(dim=-1) / deviation.norm(dim=-1, keepdim=True)


def stack(many: Sequence[Statistics]) -> Statistics:
    return Statistics(torch.stack([one.mean for one in many]), torch.stack([one.var for one in many]))


def average(many: Sequence[Statistics]) -> Statistics:
    """What running averages of these batches settle on."""
    mean, var = stack(many)
    return Statistics(mean.mean(0), var.mean(0))
