"""Moving Average Batch Normalization (Yan et al., arXiv 2001.06838)."""

from typing import Any

import torch
from torch import Tensor

from tidnorm.layers.quadratic import Plan, QuadraticNorm

MOMENTUM = 0.02
MAX_RATIO = 5.0
RENORM_AFTER = 1000


class MovingAverageBatchNorm(QuadraticNorm):
    """Divides by the quadratic mean of the real tokens of the last `window` passes, after `warmup` passes.

    The backward pass averages its own statistic over the same window. From pass 1,000, or the end of the
    warm-up if that is later, the output is also corrected toward the running statistic, as in Batch Renorm.
    """

    recent_powers: Tensor
    recent_alignments: Tensor

    def __init__(
        self, num_features: int, warmup: int = 100, window: int = 16, eps: float = 1e-5, **layout: Any
    ) -> None:
        super().__init__(num_features, warmup, eps, **layout)
        self._require(window >= 1, "window", window, "at least 1")
        self.window = window
        self.register_buffer("recent_powers", self.running_var.new_zeros(window, num_features))
        self.register_buffer("recent_alignments", self.running_var.new_zeros(window, num_features))

    def scale_shift(self) -> tuple[Tensor, Tensor]:
        scale, gain = (self.running_var + self.eps).rsqrt(), self.gain()
        if gain is not None:
            scale = scale * gain
        return scale, torch.zeros_like(scale) if self.bias is None else self.bias.to(scale.dtype)

    def options(self) -> dict[str, Any]:
        return {"window": self.window} | super().options()

    def _smoothed(self, ring: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The statistic to use in this pass, and the ring with `value` in it."""
        step = self.num_batches_tracked + 1
        slot = torch.arange(self.window, device=ring.device)[:, None] == step % self.window
        ring = torch.where(slot, value, ring)
        return torch.where(step < max(self.window + 1, self.warmup), value, ring.mean(0)), ring

    def _plan(self, power: Tensor) -> Plan:
        used, _ = self._smoothed(self.recent_powers, power)
        ratio = ((used + self.eps) / (self.running_var + self.eps)).sqrt().clamp(1 / MAX_RATIO, MAX_RATIO)
        ratio = torch.where(self.num_batches_tracked < max(RENORM_AFTER, self.warmup), 1, ratio)
        return Plan(power, used, ratio, used.clone())

    def _advance(self, plan: Plan, alignment: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        correction, alignments = self._smoothed(self.recent_alignments, alignment)
        return correction, {
            "running_var": self.running_var + MOMENTUM * (plan.used - self.running_var),
            "recent_powers": self._smoothed(self.recent_powers, plan.power)[1],
            "recent_alignments": alignments,
        }
