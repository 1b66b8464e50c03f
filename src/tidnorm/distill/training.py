"""The run: the refit, then steps of the whole model, saved now and then."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice

import torch
from torch import Tensor, nn

from tidnorm._core.progress import progress_bar
from tidnorm.distill.checkpoint import Checkpoint
from tidnorm.distill.data import Data
from tidnorm.distill.objective import Objective
from tidnorm.distill.optimizer import Optimizer, other_matrices
from tidnorm.distill.recipe import Recipe
from tidnorm.distill.refit import Refit
from tidnorm.distill.teacher_student import TeacherStudent

_SECONDS_BETWEEN_SAVES = 120


class Training:
    def __init__(self, pair: TeacherStudent, data: Data, recipe: Recipe, steps: int) -> None:
        self._pair, self._feed, self._recipe, self._steps = pair, data, recipe, steps
        self._objective = Objective(pair, recipe)
        self._optimizer: Optimizer | None = None
        self.step = self.tokens = self._norms_refitted = 0

    def run(self, checkpoint: Checkpoint | None, progress: bool) -> None:
        state = checkpoint.load() if checkpoint else None
        if state is not None:
            self._restore_student(state)
        elif checkpoint:  # A path that cannot be written should fail now, not at the interruption.
            checkpoint.save(self._state())
        if self._norms_refitted < (norms := len(self._pair.stand_ins)):
            with progress_bar("Refitting norms", norms, progress) as show:
                self._work(self._refitting(), show, checkpoint)
            self._norms_refitted = norms  # The batches may not reach them all.
        optimizer = self._optimizer = Optimizer(self._pair, self._recipe, self._steps)
        if state is not None:
            _restore_optimizer(optimizer, state)
        del state
        with progress_bar("Distilling", self._steps, progress) as show, optimizer.learning():
            self._work(self._training(optimizer), show, checkpoint)
        if checkpoint:
            checkpoint.save(self._state())

    def _work(
        self, pieces: Iterator[int], show: Callable[[int], None], checkpoint: Checkpoint | None
    ) -> None:
        """The state is whole between the pieces."""
        saved_at = time.monotonic()
        with _interruption_deferred() if checkpoint else nullcontext(threading.Event()) as interrupted:
            for done in pieces:
                show(done)
                stop = interrupted.is_set()
                if checkpoint and (stop or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES):
                    checkpoint.save(self._state())
                    saved_at = time.monotonic()
                if stop:
                    raise KeyboardInterrupt

    def _refitting(self) -> Iterator[int]:
        refit = Refit(self._pair, self._feed.calibration(), self._recipe, self._steps)
        self.tokens = refit.tokens
        for _ in refit.norms(self._norms_refitted):
            self._norms_refitted += 1
            yield self._norms_refitted

    @torch.enable_grad()
    def _training(self, optimizer: Optimizer) -> Iterator[int]:
        for batch in islice(self._feed.training(self.step, blend=self._pair.pools), self._steps - self.step):
            loss, tokens = self._objective(batch, self.step)
            loss.backward()
            optimizer.step(self.step)
            self.step, self.tokens = self.step + 1, self.tokens + tokens
            yield self.step

    def _student_tensors(self) -> dict[str, Tensor]:
        """Everything that the refit or a step may change, apart from the optimiser's state."""
        pair = self._pair
        parts = nn.ModuleList([*pair.untied.values(), *pair.stand_ins.values(), self._objective])
        tensors = {f"part.{key}": tensor for key, tensor in parts.state_dict(keep_vars=True).items()}
        known = set(map(id, tensors.values()))
        return tensors | {f"other.{key}": p for key, p in other_matrices(pair).items() if id(p) not in known}

    def _state(self) -> dict[str, Tensor]:
        state = {key: tensor.detach() for key, tensor in self._student_tensors().items()}
        if self._optimizer is not None:
            state |= self._optimizer.state_dict(prefix="optimizer.")
            for index, entry in self._optimizer.adam.state_dict()["state"].items():
                state |= {f"adam.{index}.{key}": value for key, value in entry.items()}
        return state | {"progress": torch.tensor([self.step, self.tokens, self._norms_refitted])}

    @torch.no_grad()
    def _restore_student(self, state: dict[str, Tensor]) -> None:
        self.step, self.tokens, self._norms_refitted = state["progress"].tolist()
        for key, tensor in self._student_tensors().items():
            tensor.copy_(state[key])


def _restore_optimizer(optimizer: Optimizer, state: dict[str, Tensor]) -> None:
    """A run that stopped in the refit has none."""
    adam = optimizer.adam.state_dict()
    for key, value in state.items():
        if key.startswith("optimizer."):
            optimizer.get_buffer(key.removeprefix("optimizer.")).copy_(value)
        elif key.startswith("adam."):
            _, index, name = key.split(".")
            adam["state"].setdefault(int(index), {})[name] = value.clone()
    optimizer.adam.load_state_dict(adam)


@contextmanager
def _interruption_deferred() -> Iterator[threading.Event]:
    """Let Ctrl-C wait for the end of a piece, when the state is whole. A second one stops at once."""
    interrupted = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted
        return

    def note(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
