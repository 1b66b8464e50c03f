"""Momentum on whitened gradients for the linear layers, and Adam for the rest.

A Transformer's activations have a few directions far stronger than the others, and per-weight methods spend
their steps on those. Here each gradient is multiplied by the inverse covariance of the layer's inputs, in
blocks, which makes a step head for the least-squares solution at the cost of one matrix product.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tidnorm.surgery.distill.linear import as_matrix, is_linear, matrix
from tidnorm.surgery.distill.pair import Pair
from tidnorm.surgery.distill.recipe import Recipe

_WIDEST_BLOCK = 1024
_OBSERVE_EVERY, _INVERT_EVERY = 10, 80
_FIRST_OBSERVATIONS = 4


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

    def observe(self, x: Tensor) -> None:
        blocks = x.detach().to(self.inverse.dtype).reshape(-1, *self.moment.shape[:2]).transpose(0, 1)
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


class MatrixStep(nn.Module):
    """The optimiser's state for one linear layer."""

    momentum: Tensor
    size: Tensor

    def __init__(self, layer: Any, recipe: Recipe, dtype: torch.dtype) -> None:
        super().__init__()
        self._layer = [layer]  # In a list, so that it stays out of this module's state.
        self._decay = recipe.momentum
        self.observing = False
        self.inputs = Covariance(matrix(layer).shape[1], recipe.damping, dtype, layer.weight.device)
        self.register_buffer("momentum", torch.zeros_like(layer.weight))
        self.register_buffer("size", layer.weight.detach().norm())
        layer.weight.requires_grad_(True)
        layer.register_forward_hook(self._observe)

    def _observe(self, _: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        if self.observing and output.requires_grad:
            self.inputs.observe(args[0])

    def step(self, rate: float) -> None:
        layer = self._layer[0]
        gradient, layer.weight.grad = layer.weight.grad, None
        if gradient is None or not 0 < (size := _norm(gradient)) < float("inf"):
            return
        # Every batch pulls equally hard, so one that blows up does no harm.
        self.momentum.lerp_(gradient.mul_(1 / size), 1 - self._decay)
        inverse = self.inputs.inverse
        blocks = (-1, *inverse.shape[:2])
        update = as_matrix(layer, self.momentum.to(inverse.dtype)).view(blocks).transpose(0, 1)
        # The inverse is symmetric, so either side will do. This one writes the weight's own layout.
        stored_as_matrix = as_matrix(layer, gradient) is gradient
        update = update @ inverse if stored_as_matrix else (inverse @ update.mT).mT
        as_matrix(layer, gradient).view(blocks).copy_(update.transpose(0, 1))
        layer.weight.add_(gradient, alpha=-rate * float(self.size) / max(_norm(gradient), 1e-30))


class Optimizer(nn.Module):
    """Embeddings, the head and the linear layers' biases stay as the refit left them."""

    def __init__(self, pair: Pair, recipe: Recipe, steps: int) -> None:
        super().__init__()
        self._recipe, self._steps = recipe, steps
        dtype = torch.bfloat16 if pair.bf16 else torch.float32
        layers = [layer for layer in pair.untied.values() if is_linear(layer)]
        self.matrices: Any = nn.ModuleList(MatrixStep(layer, recipe, dtype) for layer in layers)
        vectors = [p for stand_in in pair.stand_ins.values() for p in stand_in.parameters()]
        groups = [{"params": vectors, "peak": recipe.affine_rate}]
        for module in pair.student.modules():
            # Torch's attention reads its matrices without calling a layer.
            for p in module.parameters() if isinstance(module, nn.MultiheadAttention) else ():
                if p.ndim == 2:
                    groups.append(
                        {
                            "params": [p.requires_grad_(True)],
                            "peak": 2 * recipe.rate * float(p.detach().std()),
                        }
                    )
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.98))

    def prepare(self, step: int) -> None:
        """Call before the step's forward pass."""
        for state in self.matrices:
            state.observing = step < _FIRST_OBSERVATIONS or step % _OBSERVE_EVERY == 0

    @torch.no_grad()
    def step(self, step: int) -> None:
        warmup = self._recipe.warmup * self._steps
        share = min((step + 1) / warmup, (self._steps - step) / (self._steps - warmup), 1.0)
        share *= min(1.0, self._recipe.steps_at_full_rate / self._steps) ** (1 / 3)
        for state in self.matrices:
            if step in (0, _INVERT_EVERY // 4) or (step + 1) % _INVERT_EVERY == _FIRST_OBSERVATIONS:
                state.inputs.invert()
            state.step(share * self._recipe.rate)
        for group in self.adam.param_groups:
            group["lr"] = share * group["peak"]
        parameters = [p for group in self.adam.param_groups for p in group["params"]]
        if nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            self.adam.step()
        self.adam.zero_grad()


def _norm(tensor: Tensor) -> float:
    flat = tensor.reshape(-1)
    return float(flat @ flat) ** 0.5
