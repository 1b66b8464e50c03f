"""Search for inputs that fit the running statistics.

If the statistics belong to these weights, such inputs exist: the training data. If a mere scale and shift
of the given inputs fits every layer at once, the inputs are at fault. If no input fits, the statistics are.
"""

import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm.diagnostics.cases import Case
from tidnorm.diagnostics.causes.lab import Lab, on_batch
from tidnorm.diagnostics.padding import is_content
from tidnorm.diagnostics.statistics import discrepancy, widened
from tidnorm.diagnostics.visits import Visit

_STEPS = 40
_RATE = 0.2  # In deviations of the input. It falls to zero over the steps.


class _Change:
    """A learned change to one input: a scale and a shift per feature, and if `free` one per element."""

    def __init__(self, x: Tensor, free: bool) -> None:
        x = widened(x.detach())
        self._centre, self._unit = x.mean(), x.std().clamp(min=1e-12)
        # The features are last, or second in a channels-first input.
        shapes = [x.shape[-1:], (x.shape[1], *[1] * (x.ndim - 2))] if x.ndim > 2 else [x.shape[-1:], (1,)]
        self._scales = [x.new_zeros(shape, requires_grad=True) for shape in shapes]
        self._shifts = [x.new_zeros(shape, requires_grad=True) for shape in shapes]
        self._each = x.new_zeros(x.shape, requires_grad=free)

    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in (*self._scales, *self._shifts, self._each) if tensor.requires_grad]

    def __call__(self, x: Tensor) -> Tensor:
        z = ((x - self._centre) / self._unit + self._each) * (self._scales[0] + self._scales[1]).exp()
        return (self._centre + self._unit * (z + self._shifts[0] + self._shifts[1])).to(x.dtype)


def offsets(lab: Lab, case: Case) -> Tensor:
    """For each call of a norm, how far this batch's statistics lie from the running ones."""
    found: list[Tensor] = []

    def observe(visit: Visit) -> None:
        if visit.site.has_tid and visit.count:
            found.append(discrepancy(visit.statistics, visit.site.running, visit.site.module.eps).norm())

    lab.probe.run(case, on_batch, observe)
    return torch.stack(found)


def with_random_tokens(lab: Lab, case: Case) -> Tensor | None:
    """The offsets on tokens drawn evenly from the whole vocabulary. None if the model has none."""
    embeddings = [module for module in lab.probe.model.modules() if isinstance(module, nn.Embedding)]
    if not embeddings:
        return None
    words = max(embeddings, key=lambda embedding: embedding.num_embeddings)
    generator = torch.Generator().manual_seed(0)

    def draw(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (
            tuple(torch.randint(words.num_embeddings, a.shape, generator=generator).to(a) for a in args[:1])
            + args[1:]
        )

    with words.register_forward_pre_hook(draw):
        return offsets(lab, case)


def search(lab: Lab, case: Case, free: bool) -> Tensor | None:
    """The smallest offsets that changing the inputs reaches, or None if there is nothing to change.

    A free search may also move the embeddings of token inputs.
    """
    changes: dict[Any, _Change] = {
        name: _Change(tensor, free)
        for name, tensor in case.tensors().items()
        if tensor.is_floating_point() and is_content(name, tensor)
    }

    def change_embedding(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        key = module, output.shape
        if key not in changes:
            changes[key] = _Change(output, free)
        return changes[key](output)

    def attempt() -> Tensor:
        inputs = {name: changes[name](x) if name in changes else x for name, x in case.inputs.items()}
        return offsets(lab, replace(case, inputs=inputs))

    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        for module in lab.probe.model.modules() if free else ():
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_hook(change_embedding))
        current = attempt()
        parameters = [parameter for change in changes.values() for parameter in change.parameters()]
        if not (parameters and current.requires_grad):
            return None
        optimizer, reached = torch.optim.Adam(parameters, betas=(0.5, 0.7), eps=1e-20), []
        for step in range(_STEPS):
            # Not `backward`, which would add to the gradients of the model's own parameters.
            gradients = torch.autograd.grad(current.sum(), parameters, allow_unused=True)
            if all(gradient is None for gradient in gradients):
                return None
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS)
            optimizer.step()
            current = attempt()
            reached.append(current.detach())
    return min(reached, key=lambda attempt: float(attempt.sum().nan_to_num(math.inf)))
