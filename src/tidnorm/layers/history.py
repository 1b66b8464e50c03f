"""What a layer remembers of its eager training calls, so that checkpointing recomputes the same function."""

import torch

from tidnorm._core.models import Transient
from tidnorm.kernels.contract import State
from tidnorm.kernels.eager import TrainingPass


class History(Transient):
    def __init__(self) -> None:
        self.last: TrainingPass | None = None
        self._shared_prior: State | None = None
        self._recomputed = False

    def add(self, call: TrainingPass) -> None:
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
