"""What PowerNorm and MABN share: no centring, a quadratic mean, and an approximate backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tidnorm.layers.base import Norm


class Plan(NamedTuple):
    """One training pass, per channel: `z = x / sqrt(used + eps)` and `y = weight * ratio * z + bias`."""

    power: Tensor  # The batch's mean of x^2.
    used: Tensor
    ratio: Tensor
    used_backward: Tensor  # `dx` is divided by the root of this.


class QuadraticNorm(Norm):
    """Base class. `running_var` holds the running mean of x^2, which eval mode divides by.

    The state is written in the backward pass, on the device. A batch with no real token changes nothing,
    and one with a non-finite value or gradient is skipped and counted.
    """

    running_var: Tensor
    num_batches_tracked: Tensor
    num_batches_skipped: Tensor

    def __init__(self, num_features: int, warmup: int, eps: float, **layout: Any) -> None:
        super().__init__(num_features, **layout)
        self._require(warmup >= 0, "warmup", warmup, "0 or more")
        self._require(eps > 0, "eps", eps, "positive")
        self.warmup, self.eps = warmup, float(eps)
        device = layout.get("device")
        dtype = torch.promote_types(layout.get("dtype") or torch.get_default_dtype(), torch.float32)
        self.register_buffer("running_var", torch.ones(num_features, device=device, dtype=dtype))
        self.register_buffer("num_batches_tracked", torch.zeros((), device=device, dtype=torch.int64))
        self.register_buffer("num_batches_skipped", torch.zeros((), device=device, dtype=torch.int64))

    @property
    def skipped(self) -> int:
        return int(self.num_batches_skipped)

    def options(self) -> dict[str, Any]:
        return {"warmup": self.warmup, "eps": self.eps} | super().options()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for buffer in self.buffers():
            buffer.zero_()
        self.running_var.fill_(1)

    def _per_token(self, x: Tensor) -> Tensor:
        return x

    def _plan(self, power: Tensor) -> Plan:
        raise NotImplementedError

    def _advance(self, plan: Plan, alignment: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """From the mean of `z * dL/dz`: the multiple of `z` to take off `dL/dz`, and the next state."""
        raise NotImplementedError

    def _normalize(self, x: Tensor, mask: Tensor | None) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        if not self.training:
            scale = (self.running_var + self.eps).rsqrt()
            return _affine(self._per_token(wide), scale, self.gain(), self.bias).to(x.dtype)
        rows = wide.reshape(-1, self.num_features)
        real = rows.new_ones(len(rows), 1, dtype=torch.bool) if mask is None else mask.reshape(-1, 1)
        if mask is not None:
            rows = torch.where(real | rows.isfinite(), rows, 0)
        rows = self._per_token(rows)
        with torch.no_grad():
            count = real.sum()
            power = torch.where(real, rows, 0).square().sum(0) / count.clamp(min=1)
            plan = self._plan(torch.where(count > 0, power, self.running_var))
        y = _Normalize.apply(rows, self.gain(), self.bias, real, count, self, *plan)
        if torch.is_grad_enabled() and not y.requires_grad:  # No backward pass will come.
            self._commit(self._advance(plan, torch.zeros_like(power))[1], count, power)
        return y.view(x.shape).to(x.dtype)

    def _commit(self, state: dict[str, Tensor], count: Tensor, evidence: Tensor) -> None:
        finite = evidence.isfinite().all()
        taken = finite & (count > 0)
        for name, value in state.items():
            buffer = getattr(self, name)
            buffer.copy_(torch.where(taken, value, buffer))
        self.num_batches_tracked.add_(taken)
        self.num_batches_skipped.add_(~finite)


def _affine(x: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scale = scale if weight is None else scale * weight
    return x * scale if bias is None else torch.addcmul(bias, x, scale)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        real: Tensor,
        count: Tensor,
        layer: QuadraticNorm,
        *vectors: Tensor,
    ) -> Tensor:
        plan = Plan(*vectors)
        ctx.save_for_backward(x, weight, real, count, *plan)
        ctx.layer, ctx.has_bias, ctx.first_backward = layer, bias is not None, True
        return _affine(x, plan.ratio * (plan.used + layer.eps).rsqrt(), weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, real, count, *vectors = ctx.saved_tensors
        layer, plan = ctx.layer, Plan(*vectors)
        scale = (plan.used + layer.eps).rsqrt()
        gain = plan.ratio if weight is None else plan.ratio * weight
        # Padded rows use the statistics too, so their gradient counts.
        product = (dy * x).sum(0) * scale
        with torch.no_grad():
            alignment = gain * product / count.clamp(min=1)
            correction, state = layer._advance(plan, alignment)
            if ctx.first_backward:  # A retained graph can be run again, but its batch counts once.
                layer._commit(state, count, alignment + plan.power)
        if not torch.compiler.is_compiling():
            ctx.first_backward = False
        inverse = (plan.used_backward + layer.eps).rsqrt()
        dx = torch.addcmul(dy * (gain * inverse), torch.where(real, x, 0), -correction * scale * inverse)
        dweight = None if weight is None else plan.ratio * product
        return dx, dweight, dy.sum(0) if ctx.has_bias else None, *[None] * (3 + len(plan))
