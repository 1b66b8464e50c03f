"""PowerNorm (Shen et al., arXiv 2003.07845)."""

from typing import Any

import torch
from torch import Tensor

from tidnorm.layers.quadratic import Plan, QuadraticNorm

MOMENTUM = 0.1  # Of the running quadratic mean and of the backward pass's correction.


class PowerNorm(QuadraticNorm):
    """Divides by the running quadratic mean of real tokens, in training too once `warmup` passes are over.

    Each token is first divided by its own root mean square, within each of `groups` groups of channels.
    That step stays at inference, so the layer does not fold.
    """

    running_alignment: Tensor

    def __init__(
        self, num_features: int, warmup: int = 10_000, groups: int = 1, eps: float = 1e-5, **layout: Any
    ) -> None:
        super().__init__(num_features, warmup, eps, **layout)
        divides = groups >= 1 and num_features % groups == 0
        self._require(divides, "groups", groups, f"a divisor of {num_features}")
        self.groups = groups
        self.register_buffer("running_alignment", torch.zeros_like(self.running_var))

    def options(self) -> dict[str, Any]:
        return {"groups": self.groups} | super().options()

    def _per_token(self, x: Tensor) -> Tensor:
        groups = x.unflatten(-1, (self.groups, self.num_features // self.groups))
        return (groups * (groups.square().mean(-1, keepdim=True) + self.eps).rsqrt()).flatten(-2)

    def _plan(self, power: Tensor) -> Plan:
        used = torch.where(self.num_batches_tracked < self.warmup, power, self.running_var)
        return Plan(power, used, torch.ones_like(power), power.clone())

    def _advance(self, plan: Plan, alignment: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        step, running = self.num_batches_tracked + 1, self.running_var
        running = torch.where(step < self.warmup, running + (plan.power - running) / step, running)
        correction = MOMENTUM * self.running_alignment
        remaining = alignment - correction * plan.power / (plan.used + self.eps)
        return correction, {
            "running_var": running + MOMENTUM * (plan.power - running),
            "running_alignment": self.running_alignment + remaining,
        }
