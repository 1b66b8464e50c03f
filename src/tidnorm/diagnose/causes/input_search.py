"""Search for inputs that fit the running statistics.

If the statistics belong to these weights, such inputs exist: the training data. If a mere scale and shift
of the given inputs fits every layer at once, the inputs are at fault. If no input fits, the statistics are.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core.tensors import widened
from tidnorm.diagnose import thresholds
from tidnorm.diagnose.calls import NormCall
from tidnorm.diagnose.causes.ablation import Ablation, on_batch
from tidnorm.diagnose.statistics import discrepancy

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


class InputSearch:
    """Works on the largest batch. An offset is one norm's TID, both kinds together."""

    def __init__(self, ablation: Ablation) -> None:
        self._probe = ablation.probe
        self._case = max(
            ablation.cases, key=lambda case: sum(x.numel() for x in case.inputs.tensors().values())
        )
        self._embeddings = [m for m in ablation.probe.model.modules() if isinstance(m, nn.Embedding)]
        self._before = self._offsets({})

    def random_tokens_fit(self) -> bool:
        words = max(self._embeddings, key=lambda embedding: embedding.num_embeddings, default=None)
        # A subclass may take something other than ids.
        if words is None or type(words).forward is not nn.Embedding.forward:
            return False
        generator = torch.Generator().manual_seed(0)

        def draw(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            ids = torch.randint(words.num_embeddings, output.shape[:-1], generator=generator)
            return words.forward(ids.to(output.device))

        with words.register_forward_hook(draw):
            return self._total(self._offsets({})) < thresholds.TOKEN_RESIDUE

    def rescaling_fits(self) -> bool:
        def fits(offsets: Tensor) -> bool:
            total, worst = self._total(offsets), float(self._left(offsets).max())
            return total < thresholds.TOTAL_RESIDUE or (total < 0.5 and worst < thresholds.DATA_RESIDUE)

        return self._reaches(fits, free=False) is True

    def nothing_fits(self) -> bool:
        def fits(offsets: Tensor) -> bool:
            return float(self._left(offsets).mean()) < thresholds.STALE_RESIDUE

        return self._reaches(fits, free=True) is False

    def _total(self, offsets: Tensor) -> float:
        return float(offsets.sum() / self._before.sum())

    def _left(self, offsets: Tensor) -> Tensor:
        """The share of each norm's offset that remains."""
        return offsets / self._before.clamp(min=thresholds.FITTING_OFFSET / thresholds.DATA_RESIDUE)

    def _offsets(self, changes: dict[Any, _Change]) -> Tensor:
        found: list[Tensor] = []

        def observe(call: NormCall) -> None:
            if call.norm.has_tid and call.count:
                found.append(discrepancy(call.statistics, call.norm.running, call.norm.module.eps).norm())

        tensors = self._case.inputs.tensors().items()
        inputs = self._case.inputs.changed({name: changes[name](x) for name, x in tensors if name in changes})
        self._probe.run(replace(self._case, inputs=inputs), on_batch, observe)
        return torch.stack(found)

    def _reaches(self, fits: Callable[[Tensor], bool], free: bool) -> bool | None:
        """Whether descent gets there, or None if it cannot be run. A free one also moves token embeddings."""
        changes: dict[Any, _Change] = {
            name: _Change(x, free) for name, x in self._case.content().items() if x.is_floating_point()
        }

        def change_embedding(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            key = module, output.shape
            if key not in changes:
                changes[key] = _Change(output, free)
            return changes[key](output)

        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            for embedding in self._embeddings if free else ():
                stack.enter_context(embedding.register_forward_hook(change_embedding))
            try:
                return self._descend(changes, fits)
            except RuntimeError:  # A model that runs in eval mode need not be differentiable there.
                return None

    def _descend(self, changes: dict[Any, _Change], fits: Callable[[Tensor], bool]) -> bool | None:
        offsets = self._offsets(changes)
        parameters = [parameter for change in changes.values() for parameter in change.parameters()]
        if not parameters:
            return None
        optimizer = torch.optim.Adam(parameters, betas=(0.5, 0.7), eps=1e-20)
        for step in range(_STEPS):
            optimizer.zero_grad()
            offsets.sum().backward(inputs=parameters)  # The model's own gradients stay as they are.
            if all(parameter.grad is None for parameter in parameters) or not offsets.isfinite().all():
                return None
            optimizer.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS)
            optimizer.step()
            offsets = self._offsets(changes)
            if fits(offsets.detach()):
                return True
        return False
