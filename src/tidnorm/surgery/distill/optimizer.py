"""Natural-gradient steps on the linear layers, with Kronecker-factored curvature (K-FAC).

A Transformer's activations have a few directions far stronger than the rest, and per-weight methods spend
their steps on those. Here each gradient is multiplied by the inverse covariance of the layer's inputs and of
its output gradients, in blocks, so that a step costs a few matrix products.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tidnorm.surgery.distill.linear import as_matrix, is_linear, matrix
from tidnorm.surgery.distill.pair import Pair
from tidnorm.surgery.distill.recipe import Recipe

_WIDEST_BLOCK = 1024
_OBSERVE_EVERY, _INVERT_EVERY = 8, 40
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
        outputs, inputs = matrix(layer).shape
        self.inputs = Covariance(inputs, recipe.input_damping, dtype, layer.weight.device)
        self.outputs = Covariance(outputs, recipe.output_damping, dtype, layer.weight.device)
        self.register_buffer("momentum", torch.zeros_like(layer.weight))
        self.register_buffer("size", layer.weight.detach().norm())
        layer.weight.requires_grad_(True)
        layer.register_forward_hook(self._observe)

    def _observe(self, _: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        if self.observing and output.requires_grad:
            self.inputs.observe(args[0])
            output.register_hook(self.outputs.observe)

    def step(self, rate: float) -> None:
        layer = self._layer[0]
        gradient, layer.weight.grad = layer.weight.grad, None
        if gradient is None or not 0 < (size := _norm(gradient)) < float("inf"):
            return
        # Every batch pulls equally hard, so one that blows up does no harm.
        self.momentum.lerp_(gradient.mul_(1 / size), 1 - self._decay)
        stored_as_matrix = as_matrix(layer, gradient) is gradient
        left, right = (self.outputs, self.inputs) if stored_as_matrix else (self.inputs, self.outputs)
        rows = len(gradient)
        update = left.inverse @ self.momentum.to(left.inverse.dtype).view(*left.inverse.shape[:2], -1)
        update = update.view(rows, *right.inverse.shape[:2]).transpose(0, 1) @ right.inverse
        gradient.view(rows, *right.inverse.shape[:2]).copy_(update.transpose(0, 1))
        layer.weight.add_(gradient, alpha=-rate * float(self.size) / max(_norm(gradient), 1e-30))


class Optimizer(nn.Module):
    """K-FAC for linear layers, and Adam for the stand-ins and any other matrix. Embeddings stay fixed."""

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
        for state in self.matrices:
            if step == _FIRST_OBSERVATIONS - 1 or step % _INVERT_EVERY == 0:
                state.inputs.invert()
                state.outputs.invert()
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
