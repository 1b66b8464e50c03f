"""The steps of the whole student: a preconditioned step for each linear layer, and Adam for the rest."""

from collections.abc import Iterator, Mapping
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


class Optimizer:
    """A large vocabulary, the head and the linear layers' biases stay as the refit left them."""

    def __init__(self, pair: TeacherStudent, recipe: Recipe, steps: int) -> None:
        self._recipe, self._steps = recipe, steps
        others = other_matrices(pair)
        taken = set(map(id, others.values()))
        self._learners = {
            name: Preconditioner(layer, recipe.damping, pair.dtype)
            for name, layer in pair.untied.items()
            if is_linear(layer) and id(layer.weight) not in taken
        }
        self._log_sensitivities = torch.zeros(len(self._learners))
        vectors = dict(item for name, norm in pair.stand_ins.items() for item in norm.named_parameters(name))
        groups = [{"params": list(vectors.values()), "peak": recipe.affine_rate}]
        for name, parameter in others.items():
            size = float(pair.teacher.get_parameter(name).float().std(correction=0))
            groups.append({"params": [parameter.requires_grad_()], "peak": 2 * recipe.rate * size})
        self._adam, self._adam_names = torch.optim.Adam(groups, betas=(0.9, 0.98)), [*vectors, *others]

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for (name, learner), log in zip(self._learners.items(), self._log_sensitivities, strict=True):
            state |= learner.state_dict(prefix=f"learner.{name}.") | {f"learner.{name}.log_sensitivity": log}
        for index, entry in self._adam.state_dict()["state"].items():
            state |= {f"adam.{self._adam_names[index]}.{key}": value for key, value in entry.items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """A run that stopped in the refit has none."""
        own, adam = self.state(), self._adam.state_dict()
        for key, value in state.items():
            if key in own:
                own[key].copy_(value)
            elif key.startswith("adam."):
                name, _, entry = key.removeprefix("adam.").rpartition(".")
                adam["state"].setdefault(self._adam_names.index(name), {})[entry] = value.clone()
        self._adam.load_state_dict(adam)

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Run the student's forward passes in here."""
        with ExitStack() as stack:
            for preconditioner in self._learners.values():
                stack.enter_context(preconditioner.in_place())
            yield

    @torch.no_grad()
    def step(self, step: int) -> None:
        recipe = self._recipe
        peak = min(1.0, recipe.steps_at_full_rate / self._steps) ** (1 / 3)
        share = recipe.schedule(step, self._steps) * peak
        for preconditioner, ratio in zip(self._learners.values(), self._ratios(), strict=True):
            preconditioner.step(share * ratio * recipe.rate)
        step_adam(self._adam, share)

    def _ratios(self) -> list[float]:
        """A layer that the loss is sensitive to takes smaller steps, or its noise would swamp the rest."""
        logs = torch.tensor(
            [float(preconditioner.sensitivity) for preconditioner in self._learners.values()]
        ).log()
        if (known := logs.isfinite()).any():
            relative = torch.where(known, logs - logs[known].mean(), self._log_sensitivities)
            self._log_sensitivities.lerp_(relative, 0.3 if self._log_sensitivities.any() else 1.0)
            for preconditioner in self._learners.values():
                preconditioner.sensitivity.zero_()
        ratios = (-self._recipe.caution * self._log_sensitivities).exp()
        return ratios.clamp(1 / _WIDEST_RATIO, _WIDEST_RATIO).tolist()


def other_matrices(pair: TeacherStudent) -> dict[str, nn.Parameter]:
    """Those that no preconditioner can take: attention's, small tables, convolutions and class tokens."""
    # Torch's attention reads its matrices without calling a layer.
    attention = (m for m in pair.student.modules() if isinstance(m, nn.MultiheadAttention))
    found = [p for module in attention for p in module.parameters() if p.ndim == 2]
    layers: list[Any] = [
        m for m in pair.untied.values() if _is_small_table(m) or (is_linear(m) and not is_plain(m))
    ]
    chosen = set(map(id, (*found, *(layer.weight for layer in layers))))
    named = pair.student.named_parameters()
    return {name: p for name, p in named if id(p) in chosen or (p.ndim > 2 and p.numel() > 1)}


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
