"""The run: a closed-form start, then gradient steps, saved now and then."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor, nn

from tidnorm.surgery.distill.checkpoint import Checkpoint
from tidnorm.surgery.distill.feed import Feed
from tidnorm.surgery.distill.objective import Objective
from tidnorm.surgery.distill.optimizer import Optimizer
from tidnorm.surgery.distill.pair import Pair
from tidnorm.surgery.distill.recipe import Recipe
from tidnorm.surgery.distill.refit import refit

_SECONDS_BETWEEN_SAVES = 120


class Training:
    def __init__(self, pair: Pair, feed: Feed, recipe: Recipe, steps: int) -> None:
        self._pair, self._feed, self._recipe, self._steps = pair, feed, recipe, steps
        self._objective, self._optimizer = Objective(pair, recipe), Optimizer(pair, recipe, steps)
        self.step = self.tokens = 0

    def run(self, checkpoint: Checkpoint | None, progress: bool) -> None:
        state = checkpoint.load() if checkpoint else None
        if state is None:
            with _bar("Refitting norms", 0, len(self._pair.stand_ins), progress) as advance:
                self.tokens = refit(self._pair, self._feed.calibration(), self._recipe, advance)
            if checkpoint:  # A path that cannot be written should fail now, not at the interruption.
                checkpoint.save(self._state())
        else:
            self._restore(state)
        saved_at = time.monotonic()
        with (
            _bar("Distilling", self.step, self._steps, progress) as advance,
            _interruption_deferred() as interrupted,
            torch.enable_grad(),
        ):
            for batch in islice(self._feed.training(self.step), self._steps - self.step):
                self._optimizer.prepare(self.step)
                loss, tokens = self._objective(batch, self.step)
                loss.backward()
                self._optimizer.step(self.step)
                self.step, self.tokens = self.step + 1, self.tokens + tokens
                advance()
                stop = interrupted.is_set()
                due = self.step == self._steps or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                if checkpoint and (stop or due):
                    checkpoint.save(self._state())
                    saved_at = time.monotonic()
                if stop:
                    raise KeyboardInterrupt

    def _live_tensors(self) -> dict[str, Tensor]:
        """Everything that the refit or a step may change, apart from Adam's state."""
        pair = self._pair
        parts = nn.ModuleList(
            [*pair.untied.values(), *pair.stand_ins.values(), self._objective, self._optimizer]
        )
        tensors = {f"part.{key}": tensor for key, tensor in parts.state_dict(keep_vars=True).items()}
        known = set(map(id, tensors.values()))
        trained = ((key, p) for key, p in pair.student.named_parameters() if p.requires_grad)
        return tensors | {f"other.{key}": p for key, p in trained if id(p) not in known}

    def _state(self) -> dict[str, Tensor]:
        adam = self._optimizer.adam.state_dict()["state"]
        return {
            "progress": torch.tensor([self.step, self.tokens]),
            **{key: tensor.detach() for key, tensor in self._live_tensors().items()},
            **{f"adam.{index}.{key}": value for index, entry in adam.items() for key, value in entry.items()},
        }

    @torch.no_grad()
    def _restore(self, state: dict[str, Tensor]) -> None:
        self.step, self.tokens = state["progress"].tolist()
        for key, tensor in self._live_tensors().items():
            tensor.copy_(state[key])
        adam = self._optimizer.adam.state_dict()
        for key, value in state.items():
            if key.startswith("adam."):
                _, index, name = key.split(".")
                adam["state"].setdefault(int(index), {})[name] = value.clone()
        self._optimizer.adam.load_state_dict(adam)


@contextmanager
def _bar(title: str, done: int, total: int, shown: bool) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and a line every tenth of the way in a log."""
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not (shown and live), refresh_per_second=2) as bar:
        task = bar.add_task(title, total=total, completed=done)

        def advance() -> None:
            nonlocal done
            done += 1
            bar.advance(task)
            if shown and not live and 10 * done // total > 10 * (done - 1) // total:
                print(f"{title}: {done}/{total}", file=sys.stderr)

        yield advance


@contextmanager
def _interruption_deferred() -> Iterator[threading.Event]:
    """Let Ctrl-C wait for the end of the step, when the state is whole. A second one stops at once."""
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
