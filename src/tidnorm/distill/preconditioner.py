"""Trains one linear layer by momentum on its whitened gradient.

A Transformer's activations have a few directions far stronger than the others, and per-weight methods spend
their steps on those. Here the gradient is multiplied by the inverse covariance of the layer's inputs, in
blocks, which makes a step head for the least-squares solution at the cost of one matrix product.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tidnorm._core.huggingface.models import is_transposed_linear
from tidnorm.distill.linear import as_matrix, matrix

_MOMENTUM = 0.9
_WIDEST_BLOCK = 1024
_FIRST_OBSERVATIONS, _OBSERVE_EVERY = 4, 10
_FIRST_INVERSIONS, _INVERT_EVERY = (0, 3, 10, 30, 90), 180


class Covariance(nn.Module):
    """A running, block-diagonal second moment, scaled to a mean eigenvalue of one, and its damped inverse."""

    moment: Tensor
    inverse: Tensor
    count: Tensor

    def __init__(self, width: int, damping: float, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        block = max(size for size in range(1, _WIDEST_BLOCK + 1) if width % size == 0)
        identity = torch.eye(block, device=device).repeat(width // block, 1, 1)
        self._damping = damping
        self.register_buffer("moment", identity)
        self.register_buffer("inverse", identity.to(dtype, copy=True))
        self.register_buffer("count", torch.zeros((), device=device))

    def observe(self, rows: Tensor) -> None:
        blocks = rows.reshape(-1, *self.moment.shape[:2]).transpose(0, 1)
        moment = (blocks.mT @ blocks).float()
        size = moment.diagonal(dim1=1, dim2=2).mean()
        if size.isfinite() and size > 0:
            self.count += 1
            self.moment.lerp_(moment / size, (1 / self.count).clamp(min=0.1))

    def invert(self) -> None:
        damping, failed = self._damping, True
        while failed:  # Rounding to bf16 can leave the moment slightly indefinite.
            damped = self.moment.clone()
            damped.diagonal(dim1=1, dim2=2).add_(damping)
            factor, info = torch.linalg.cholesky_ex(damped)
            damping, failed = 2 * damping, bool(info.any())
        self.inverse.copy_(torch.cholesky_inverse(factor))


class Preconditioner(nn.Module):
    """Computes the layer's output in its place. The backward pass moves the momentum, and `step` the weight.

    Autograd and autocast would copy each gradient and weight between the two precisions several times.

    Attributes:
        sensitivity: How much the loss changes, per weight, along a step of unit relative size.
    """

    momentum: Tensor
    output_squares: Tensor
    size: Tensor
    sensitivity: Tensor
    passes: Tensor

    def __init__(self, layer: Any, damping: float, dtype: torch.dtype) -> None:
        super().__init__()
        self._layer = [layer]  # In a list, so that it stays out of this module's state.
        (outputs, inputs), device = matrix(layer).shape, layer.weight.device
        self.rounded = layer.weight.detach().to(dtype)
        self.inputs = Covariance(inputs, damping, dtype, device)
        self.register_buffer("momentum", torch.zeros_like(self.rounded))
        self.register_buffer("output_squares", torch.zeros(outputs, device=device))
        self.register_buffer("size", layer.weight.detach().norm())
        self.register_buffer("sensitivity", torch.zeros(()))
        self.register_buffer("passes", torch.zeros((), dtype=torch.long))
        self._learned = False

    @property
    def layer(self) -> Any:
        return self._layer[0]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Have calls of the layer come here."""
        self.layer.forward = self.forward
        try:
            yield
        finally:
            del self.layer.forward

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.rounded.dtype)
        # The backward pass must come here even if nothing before this layer is trained.
        wanted = torch.empty(0, device=x.device, requires_grad=True)
        return _Product.apply(rows, self.layer.bias, wanted, self).view(*x.shape[:-1], -1)

    def learn(self, x: Tensor, dy: Tensor) -> None:
        passes = int(self.passes)
        self.passes += 1
        if passes < _FIRST_OBSERVATIONS or passes % _OBSERVE_EVERY == 0:
            self._observe(x, dy)
        if passes in _FIRST_INVERSIONS or passes % _INVERT_EVERY == 0:
            self.inputs.invert()
        gradient = self._whitened(x, dy)
        if 0 < (size := _norm(gradient)) < math.inf:
            # Every batch pulls equally hard, so one that blows up does no harm.
            self.momentum.mul_(_MOMENTUM).add_(gradient, alpha=1 / size)
            self._learned = True

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Move the weight by `rate` times its first norm."""
        if self._learned:
            self.layer.weight.add_(self.momentum, alpha=-rate * float(self.size) / _norm(self.momentum))
            self.rounded.copy_(self.layer.weight)
        self._learned = False

    def _observe(self, x: Tensor, dy: Tensor) -> None:
        self.inputs.observe(x)
        squares = (dy * dy).sum(0).float()
        if 0 < (mean := float(squares.mean())) < math.inf:
            self.output_squares.lerp_(squares / mean, 1 / self.inputs.count.clamp(1, 10))
        changes = (F.linear(x, as_matrix(self.layer, self.momentum)) * dy).float().sum(1)
        per_step = float(self.size) / (_norm(self.momentum) or math.inf)
        seen = float(changes.abs().sum()) * per_step / math.sqrt(self.momentum.numel())
        self.sensitivity.fill_(seen if math.isfinite(seen) else 0)

    def _whitened(self, x: Tensor, dy: Tensor) -> Tensor:
        """In the weight's own layout. Each output also counts alike, whatever the size of its gradients."""
        squares = self.output_squares
        dy = dy * (squares + 0.1 * squares.median() + 1e-6).rsqrt().to(dy.dtype)
        inverses = self.inputs.inverse
        # The order of each product is chosen by its shapes.
        chains = zip(x.split(inverses.shape[1], 1), inverses, strict=True)
        if is_transposed_linear(self.layer):
            return _joined([torch.linalg.multi_dot([inverse, part.T, dy]) for part, inverse in chains], 0)
        return _joined([torch.linalg.multi_dot([dy.T, part, inverse]) for part, inverse in chains], 1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, _: Tensor, preconditioner: Preconditioner
    ) -> Tensor:
        ctx.preconditioner = preconditioner
        ctx.save_for_backward(x)
        weight = as_matrix(preconditioner.layer, preconditioner.rounded)
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:  # type: ignore[override]
        preconditioner, dy = ctx.preconditioner, dy.contiguous()
        preconditioner.learn(*ctx.saved_tensors, dy)
        wants_x, wants_bias, *_ = ctx.needs_input_grad
        dx = dy @ as_matrix(preconditioner.layer, preconditioner.rounded) if wants_x else None
        return dx, dy.sum(0) if wants_bias else None, None, None


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))
