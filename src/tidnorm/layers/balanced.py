"""Balanced BN: a penalty that sizes itself, then a freeze."""

from typing import Any

from tidnorm.kernels import distributed
from tidnorm.kernels.contract import NEVER, Rule
from tidnorm.layers.batchnorm import BatchNorm


class BalancedBatchNorm(BatchNorm):
    """Masked BN that closes its own train/eval gap, with no change to the loss.

    The backward pass pulls the batch statistics toward the running ones, with a gradient in proportion to
    the task's own. Late in training the layer freezes, and finishes as the function that is deployed.

    Args:
        total_steps: Optimizer steps in the run. None is for a run of unknown length: the layer then never
            freezes, and renormalises as Batch Renorm does.
        passes_per_step: Forward passes per optimizer step, as with accumulation or two towers.
        strength: The size of the pull, per unit of discrepancy, relative to the task's gradient.
        freeze_at: The share of the run that trains on batch statistics.
    """

    def __init__(
        self,
        num_features: int,
        *,
        total_steps: int | None,
        passes_per_step: int = 1,
        strength: float = 0.5,
        freeze_at: float = 0.8,
        **options: Any,
    ) -> None:
        super().__init__(num_features, **options)
        self._require(strength >= 0, "strength", strength, "0 or more")
        self._require(0 <= freeze_at <= 1, "freeze_at", freeze_at, "from 0 to 1")
        self.strength, self.freeze_at = float(strength), float(freeze_at)
        self.schedule(total_steps, passes_per_step)

    def schedule(self, total_steps: int | None, passes_per_step: int = 1) -> None:
        """Set the length of the run. Passes already made count toward it, and a frozen layer stays frozen."""
        self._require(
            total_steps is None or total_steps >= 1, "total_steps", total_steps, "None or at least 1"
        )
        self._require(passes_per_step >= 1, "passes_per_step", passes_per_step, "at least 1")
        self.total_steps, self.passes_per_step = total_steps, passes_per_step
        distributed.forget_phase(self.counters)

    @property
    def freeze_after(self) -> int | None:
        """The number of training passes on batch statistics."""
        if self.total_steps is None:
            return None
        # The small term keeps a product such as 0.29 * 100 from rounding down.
        return max(1, int(self.total_steps * self.passes_per_step * self.freeze_at + 1e-6))

    def options(self) -> dict[str, Any]:
        own = {
            "total_steps": self.total_steps,
            "passes_per_step": self.passes_per_step,
            "strength": self.strength,
            "freeze_at": self.freeze_at,
        }
        return own | super().options()

    def _rule(self) -> Rule:
        passes = self.freeze_after
        renorm_after, freeze_after = (0.0, NEVER) if passes is None else (NEVER, float(passes))
        return Rule(self.eps, self.momentum, self.strength, 0.0, 0.0, 0.0, renorm_after, freeze_after)
