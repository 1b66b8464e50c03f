"""The steps of the whole student: a preconditioned step for each linear layer, and Adam for the rest."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm.distill.linear import is_linear, is_plain
from tidnorm.distill.preconditioner import Preconditioner
from tidnorm.distill.recipe import Recipe
from tidnorm.distill.teacher_student import TeacherStudent

_LARGEST_TABLE = 4100
_WIDEST_RATIO = 6.0  # Between a layer's rate and the common one.


class Optimizer(nn.Module):
    """A large vocabulary, the head and the linear layers' biases stay as the refit left them."""

    log_sensitivities: Tensor

    def __init__(self, pair: TeacherStudent, recipe: Recipe, steps: int) -> None:
        super().__init__()
        self._recipe, self._steps = recipe, steps
        others = other_matrices(pair)
        taken = set(map(id, others.values()))
        layers = [m for m in pair.untied.values() if is_linear(m) and id(m.weight) not in taken]
        # Checkpoints hold their state under this name.
        self.learners: Any = nn.ModuleList(
            Preconditioner(layer, recipe.damping, pair.dtype) for layer in layers
        )
        self.register_buffer("log_sensitivities", torch.zeros(len(layers)))
        vectors = [p for stand_in in pair.stand_ins.values() for p in stand_in.parameters()]
        groups = [{"params": vectors, "peak": recipe.affine_rate}]
        for name, parameter in others.items():
            size = float(pair.teacher.get_parameter(name).float().std(correction=0))
            groups.append({"params": [parameter.requires_grad_()], "peak": 2 * recipe.rate * size})
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.98))

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Run the student's forward passes in here."""
        with ExitStack() as stack:
            for preconditioner in self.learners:
                stack.enter_context(preconditioner.in_place())
            yield

    @torch.no_grad()
    def step(self, step: int) -> None:
        recipe = self._recipe
        peak = min(1.0, recipe.steps_at_full_rate / self._steps) ** (1 / 3)
        share = recipe.schedule(step, self._steps) * peak
        for preconditioner, ratio in zip(self.learners, self._ratios(), strict=True):
            preconditioner.step(share * ratio * recipe.rate)
        step_adam(self.adam, share)

    def _ratios(self) -> list[float]:
        """A layer that the loss is sensitive to takes smaller steps, or its noise would swamp the rest."""
        logs = torch.tensor([float(preconditioner.sensitivity) for preconditioner in self.learners]).log()
        if (known := logs.isfinite()).any():
            relative = torch.where(known, logs - logs[known].mean(), self.log_sensitivities)
            self.log_sensitivities.lerp_(relative, 0.3 if self.log_sensitivities.any() else 1.0)
            for preconditioner in self.learners:
                preconditioner.sensitivity.zero_()
        ratios = (-self._recipe.caution * self.log_sensitivities).exp()
        return ratios.clamp(1 / _WIDEST_RATIO, _WIDEST_RATIO).tolist()


def other_matrices(pair: TeacherStudent) -> dict[str, nn.Parameter]:
    """Those that no preconditioner can take, and small tables such as that of positions."""
    # Torch's attention reads its matrices without calling a layer.
    attention = (m for m in pair.student.modules() if isinstance(m, nn.MultiheadAttention))
    found = [p for module in attention for p in module.parameters() if p.ndim == 2]
    layers: list[Any] = [
        m for m in pair.untied.values() if _is_small_table(m) or (is_linear(m) and not is_plain(m))
    ]
    chosen = set(map(id, (*found, *(layer.weight for layer in layers))))
    return {name: p for name, p in pair.student.named_parameters() if id(p) in chosen}


def _is_small_table(module: nn.Module) -> bool:
    return type(module) is nn.Embedding and not module.sparse and module.num_embeddings <= _LARGEST_TABLE


def step_adam(adam: torch.optim.Adam, share: float) -> None:
    """A clipped step at a share of each group's peak rate, unless a gradient is not finite."""
    for group in adam.param_groups:
        group["lr"] = share * group["peak"]
    parameters = [p for group in adam.param_groups for p in group["params"]]
    if nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
        adam.step()
    adam.zero_grad()
