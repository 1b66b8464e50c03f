"""What a layer remembers of its eager training calls, so that checkpointing recomputes the same function."""

from typing import Any

import torch

from tidnorm.kernels.contract import State
from tidnorm.kernels.eager import Call


def recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as activation checkpointing's does."""
    return torch._C._current_graph_task_id() != -1


def learning() -> bool:
    """Whether a backward pass can follow this forward pass."""
    # Reentrant checkpointing runs its first pass inside an autograd function, where both kinds of
    # differentiation are off. Under `no_grad` only one is.
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


class History:
    """A copy or a pickle starts afresh."""

    def __init__(self) -> None:
        self.last: Call | None = None
        self._shared_prior: State | None = None
        self._recomputed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return History, ()

    def add(self, call: Call) -> None:
        """Note a first forward pass."""
        # With two forwards before one backward, the later one's backward moves the buffers before the
        # earlier one is recomputed.
        overlapping = self.last is not None and not (self.last.finished or self._recomputed)
        self._shared_prior = State(*map(torch.clone, call.state)) if overlapping else None
        self.last, self._recomputed = call, False

    def prior_for_recomputing(self, state: State) -> State:
        """The buffers as the first pass saw them."""
        self._recomputed = True
        return self._shared_prior or state
