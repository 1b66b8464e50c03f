"""Regularized BN (Wang, Wu and Huang, arXiv 2210.05153)."""

from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core.errors import InputError, TidnormError
from tidnorm._core.internals import learning, recomputing
from tidnorm._core.models import Transient
from tidnorm.kernels import eager
from tidnorm.kernels.contract import Rule
from tidnorm.layers.batchnorm import BatchNorm

_STEPS_WITHOUT_PENALTY = 3
_EAGER_PASSES = 1024  # Passes whose penalties may wait, if no backward pass says that a step is over.
_COMPILED_PASSES = 5  # Each count is another graph, and torch allows eight.


class _Penalties(Transient):
    """The penalties that wait for `penalty`."""

    def __init__(self) -> None:
        self.values: list[Tensor] = []
        self.calls: list[eager.TrainingPass] = []
        self.detached: list[Tensor] = []  # from the first passes of reentrant checkpointing


class RegularizedBatchNorm(BatchNorm):
    """Masked BN with a penalty on the distance between batch and running statistics.

    Add `tidnorm.penalty(model)` to a mean loss at every step. The penalty is
    `mean_weight * sum((m - M)^2) + std_weight * sum((s - S)^2)` over channels; with `l1_variance` its
    second sum is `sum(|v - V|)`.
    """

    def __init__(
        self,
        num_features: int,
        mean_weight: float = 0.01,
        std_weight: float = 0.01,
        l1_variance: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(num_features, **options)
        self._require(mean_weight >= 0, "mean_weight", mean_weight, "0 or more")
        self._require(std_weight >= 0, "std_weight", std_weight, "0 or more")
        self.mean_weight, self.std_weight, self.l1_variance = (
            float(mean_weight),
            float(std_weight),
            l1_variance,
        )
        self._waiting = _Penalties()

    def options(self) -> dict[str, Any]:
        own = {
            "mean_weight": self.mean_weight,
            "std_weight": self.std_weight,
            "l1_variance": self.l1_variance,
        }
        return own | super().options()

    def _rule(self) -> Rule:
        std_weight, var_weight = (0.0, self.std_weight) if self.l1_variance else (self.std_weight, 0.0)
        return Rule(self.eps, self.momentum, 0.0, self.mean_weight, std_weight, var_weight)

    def _run(
        self,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        call: eager.TrainingPass,
    ) -> Tensor:
        waiting = self._waiting
        if (again := recomputing()) or not learning():
            if again and waiting.detached:
                call.penalty_grad = self._detached_penalty_grad()
            return super()._run(x, mask, weight, bias, call)

        steps = sum(earlier.finished for earlier in waiting.calls)
        if steps >= _STEPS_WITHOUT_PENALTY or len(waiting.calls) >= _EAGER_PASSES:
            self._take()
            raise self._penalty_missing()
        call.wants_penalty = True
        y, penalties = eager.normalize(x, mask, weight, bias, call)
        if not torch.is_grad_enabled():
            # Reentrant checkpointing's first pass has no graph. A leaf catches the gradient for its second.
            penalties = penalties.clone().requires_grad_()
            waiting.detached = [earlier for earlier in waiting.detached if earlier.grad is None] + [penalties]
        waiting.values.append(penalties)
        waiting.calls.append(call)
        return y

    def _detached_penalty_grad(self) -> Tensor:
        grad = self._waiting.detached.pop().grad
        if grad is None:
            self._waiting.detached.clear()
            raise self._penalty_missing()
        return grad

    def _keep_compiled_penalty(self, penalties: Tensor) -> None:
        if torch.is_grad_enabled():
            if len(self._waiting.values) >= _COMPILED_PASSES:
                raise self._penalty_missing()
            self._waiting.values.append(penalties)

    def _penalty_missing(self) -> TidnormError:
        return TidnormError(
            f"{self.name} is being trained without its penalty, which makes it plain BN. Add "
            "tidnorm.penalty(model) to the loss before each backward pass, or use BalancedBatchNorm, "
            "which needs no term in the loss."
        )

    def _take(self) -> list[Tensor]:
        waiting = self._waiting
        values, waiting.values, waiting.calls = waiting.values, [], []
        return values


def penalty(model: nn.Module) -> Tensor:
    """The RBN penalty of the training forward passes since the last call, to add to a mean loss.

    It is zero if there were none, or if the model has no RBN layer.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"penalty takes the model, not {type(model).__name__}.")
    values = [
        value
        for layer in model.modules()
        if isinstance(layer, RegularizedBatchNorm)
        for value in layer._take()
    ]
    if not values:
        return torch.zeros(())
    if len(values) == 1:
        return values[0].sum()
    return torch.cat([value.to(values[-1].device) for value in values]).sum()
