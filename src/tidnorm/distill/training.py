"""The run: the refit, then steps of the whole model, saved now and then."""

import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import islice

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch
from tidnorm._core.progress import progress_bar
from tidnorm.distill.checkpoint import Checkpoint
from tidnorm.distill.data import Data
from tidnorm.distill.linear import untied_modules
from tidnorm.distill.objective import Objective
from tidnorm.distill.optimizer import Optimizer, other_matrices
from tidnorm.distill.recipe import Recipe
from tidnorm.distill.refit import Refit
from tidnorm.distill.survey import Survey
from tidnorm.distill.teacher_student import TeacherStudent

_SECONDS_BETWEEN_SAVES = 120
_MOST_CALIBRATION_BATCHES = 512
_TOKENS_FOR_HARM = 6000
_NOT_FINITE_IN_A_ROW = 20
_FEWEST_STEPS_TO_JUDGE = 25
# What things cost, in forward passes of the teacher over as many tokens.
_STEP, _BLOCK_STEP, _CALIBRATION = 5.5, 1.6, 5.0


class Training:
    def __init__(
        self,
        pair: TeacherStudent,
        data: Data,
        recipe: Recipe,
        steps: int,
        checkpoint: Checkpoint | None,
        progress: bool,
    ) -> None:
        self._pair, self._data, self._recipe, self._steps = pair, data, recipe, steps
        self._checkpoint, self._progress = checkpoint, progress
        self._objective = Objective(pair, recipe)
        self._optimizer: Optimizer | None = None
        self.step = self.tokens = self._norms_refitted = 0
        self.harm: dict[str, float] = {}

    def run(self, keep: int | list[str], clamp: bool, is_hopeless: Callable[[], bool]) -> None:
        """It ends early if the loss is no longer finite, or if the student is hopeless after a quarter."""
        checkpoint, norms = self._checkpoint, len(self._pair.stand_ins)
        state = checkpoint.load(self._pair) if checkpoint else None
        if state is not None:
            self.step, self.tokens, self._norms_refitted = state["progress"].tolist()
        per_norm = self._refit_in_steps() / norms

        def done() -> float:
            return per_norm * self._norms_refitted + self.step

        total = per_norm * norms + self._steps
        with progress_bar(
            "Distilling", total, self._progress, done(), total * self._seconds_a_step()
        ) as show:
            batches, tokens = self._survey(keep, clamp)
            if checkpoint and state is None:  # A path that cannot be written should fail now.
                checkpoint.save(self._state())
            if self._norms_refitted < norms:
                self.tokens = tokens
                self._work(self._refitting(batches, state), lambda: show(done()))
                self._norms_refitted = norms  # The batches may not reach them all.
            elif state is not None:
                self._restore(state, self._student_tensors())
            optimizer = self._optimizer = Optimizer(self._pair, self._recipe, self._steps)
            if state is not None:
                optimizer.restore(state)
            del state, batches
            with optimizer.learning():
                self._work(self._training(optimizer, is_hopeless), lambda: show(done()))
        if checkpoint:
            checkpoint.save(self._state())
        self._optimizer = None

    def _refit_in_steps(self) -> float:
        recipe = self._recipe
        passes = recipe.calibration_tokens(self._steps) / recipe.step_tokens
        return (_CALIBRATION * passes + _BLOCK_STEP * recipe.block_steps(self._steps)) / _STEP

    def _seconds_a_step(self) -> float:
        batch, times = next(self._data.training(0, vary=False)), []
        for _ in range(2):  # The first pass builds its kernels.
            start = time.perf_counter()
            float(self._pair.teach(batch).norms[-1].y.sum())
            times.append(time.perf_counter() - start)
        return _STEP * min(times)

    def _survey(self, keep: int | list[str], clamp: bool) -> tuple[list[Batch], int]:
        """Settle the bounds and the norms to keep. Returns the batches for the refit, and their tokens."""
        pair, survey = self._pair, Survey(self._pair)
        batches = []
        for batch in islice(self._data.calibration(), _MOST_CALIBRATION_BATCHES):
            batches.append(batch)
            survey.add(batch, weigh=survey.tokens < _TOKENS_FOR_HARM)
            if survey.tokens >= self._recipe.calibration_tokens(self._steps):
                break
        self.harm = survey.harm()
        kept = list(self.harm)[:keep] if isinstance(keep, int) else keep
        if self._checkpoint:
            kept = self._checkpoint.keeping(kept, isinstance(keep, int), pair)
        for name, stand_in in pair.stand_ins.items():
            stand_in.kept, stand_in.bounds = name in kept, survey.bounds(name) if clamp else None
            stand_in.refitted = name not in kept or survey.passes_sinks_on(name)
        return batches, survey.tokens

    def _work(self, pieces: Generator[None, None, None], show: Callable[[], None]) -> None:
        """The state is whole between the pieces."""
        checkpoint, saved_at = self._checkpoint, time.monotonic()
        deferring = _interruption_deferred() if checkpoint else nullcontext(threading.Event())
        with deferring as interrupted, closing(pieces):
            for _ in pieces:
                show()
                stop = interrupted.is_set()
                if checkpoint and (stop or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES):
                    checkpoint.save(self._state())
                    saved_at = time.monotonic()
                if stop:
                    raise KeyboardInterrupt

    def _refitting(
        self, batches: list[Batch], state: dict[str, Tensor] | None
    ) -> Generator[None, None, None]:
        def restore(modules: list[nn.Module]) -> None:
            own = {id(tensor) for module in modules for tensor in module.state_dict(keep_vars=True).values()}
            self._restore(state or {}, {k: t for k, t in self._student_tensors().items() if id(t) in own})

        refit = Refit(self._pair, self._recipe, self._steps)
        with closing(refit.norms(batches, self.tokens, self._norms_refitted, restore)) as norms:
            for _ in norms:
                self._norms_refitted += 1
                yield

    def _training(self, optimizer: Optimizer, is_hopeless: Callable[[], bool]) -> Generator[None, None, None]:
        not_finite = 0
        for batch in islice(self._data.training(self.step, vary=self._pair.pools), self._steps - self.step):
            if self.step == self._steps // 4 >= _FEWEST_STEPS_TO_JUDGE and is_hopeless():
                return
            with torch.enable_grad():
                loss, tokens = self._objective(batch, self.step)
                loss.backward()
            optimizer.step(self.step)
            self.step, self.tokens = self.step + 1, self.tokens + tokens
            yield
            if (not_finite := 0 if loss.isfinite() else not_finite + 1) == _NOT_FINITE_IN_A_ROW:
                return

    def _student_tensors(self) -> dict[str, Tensor]:
        """Everything that the refit or a step may change, apart from the optimiser's state."""
        pair = self._pair
        parts = untied_modules(pair.student) | pair.stand_ins
        if pair.has_vocabulary:
            parts.pop(pair.head_name, None)
        tensors = {f"student.{name}": matrix for name, matrix in other_matrices(pair).items()}
        for name, part in parts.items():
            tensors |= part.state_dict(prefix=f"student.{name}.", keep_vars=True)
        return tensors | {"objective.sizes": self._objective.sizes}

    def _state(self) -> dict[str, Tensor]:
        state = {key: tensor.detach() for key, tensor in self._student_tensors().items()}
        if self._optimizer is not None:
            state |= self._optimizer.state()
        return state | {"progress": torch.tensor([self.step, self.tokens, self._norms_refitted])}

    @staticmethod
    @torch.no_grad()
    def _restore(state: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
        for key in tensors.keys() & state.keys():
            tensors[key].copy_(state[key])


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
