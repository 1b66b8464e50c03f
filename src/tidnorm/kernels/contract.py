"""What the layers and the back ends agree on.

Every batch norm here has one shape. Forward: masked column moments, a rule on vectors of length C, then
an affine map of each row. Backward: three column sums, a rule, then another map. A back end is those four
primitives, and distributed training is one all-reduce between each pair.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

NEVER = 1e30  # A pass count that no run reaches. Finite, so that the rules need no branch for it.

MAX_RATIO = 3.0  # Batch Renorm's limit on batch deviation over running deviation
MAX_OFFSET = 5.0  # and on the distance between the means, in running deviations.
SHRINK_CAP = 0.05  # Balanced BN: how much of the pull toward smaller activations is cancelled.
PULL_CAP = 0.5  # Balanced BN: the penalty's gradient is at most this share of the task's.

# Rows of `stats`, the (9, C) record of one forward pass. For a frozen layer, and for a batch of under
# two real tokens, which has no variance, COUNT is 0 and MEAN and VAR hold the running statistics.
COUNT, MEAN, VAR, PRIOR_MEAN, PRIOR_VAR, GAIN, OFFSET, DRIFT, PENALTY = range(9)
STATS_ROWS = 9

# Rows of `grads`, the (4, C) result of the backward rule.
WEIGHT_GRAD, BIAS_GRAD, CONSTANT, SLOPE = range(4)

# Entries of `State.counters`.
PASSES, SKIPPED, FROZEN = range(3)


class Rule(NamedTuple):
    """The numbers that tell one batch norm from another. The defaults give plain BN."""

    eps: float
    momentum: float
    strength: float = 0.0  # balanced BN's penalty
    mean_weight: float = 0.0  # RBN's penalty on (m - M)^2
    std_weight: float = 0.0  # on (s - S)^2
    var_weight: float = 0.0  # on |v - V|
    renorm_after: float = NEVER
    freeze_after: float = NEVER


class State(NamedTuple):
    """A layer's buffers. The forward pass reads them, and only the backward pass writes them."""

    mean: Tensor
    var: Tensor
    tracked: Tensor
    counters: Tensor
    tid_sums: Tensor  # mean TID, variance TID, batches


class Moments(NamedTuple):
    """The number of real tokens, and their mean and biased variance per channel."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    var: Tensor


def row_stride(x: Tensor, width: int) -> int:
    """The elements from one row to the next, in either layout that a back end is given."""
    return width if x.is_contiguous() else x.stride(0)


class Backend(Protocol):
    """Four primitives on rows of C channels.

    `x` and `dy` are contiguous, or 2-D with unit column stride. `mask` is contiguous, one flag per row.
    A map whose `out` is None applies the rule only, and leaves the rows to a compiler.
    """

    def forward_sums(self, x: Tensor, mask: Tensor | None, counters: Tensor | None) -> Tensor:
        """(parts, 3, C): the count, mean and variance of each part's real rows; zeros once frozen."""

    def forward_map(
        self,
        x: Tensor,
        mask: Tensor | None,
        sums: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        state: State,
        rule: Rule,
        out: Tensor | None,
    ) -> Tensor:
        """Return `stats`, and write `weight * (GAIN * (x - MEAN) + OFFSET) + bias` to `out`."""

    def backward_sums(
        self, dy: Tensor, x: Tensor, mask: Tensor | None, stats: Tensor, weight: Tensor | None
    ) -> Tensor:
        """(parts, 3, C): sum(dy), sum(dy (x - MEAN)), and a row whose sum is |weight dy|^2 on real rows."""

    def backward_map(
        self,
        dy: Tensor,
        x: Tensor,
        mask: Tensor | None,
        sums: Tensor,
        stats: Tensor,
        weight: Tensor | None,
        penalty_grad: Tensor | None,
        state: State | None,
        rule: Rule,
        out: Tensor | None,
    ) -> Tensor:
        """Return `grads`, update `state` if given, and write dx to `out`.

        dx is `weight * GAIN * dy`, plus `CONSTANT + SLOPE * (x - MEAN)` on real rows. The channels'
        penalties are only ever summed, so the first element of `penalty_grad` stands for all.
        """
