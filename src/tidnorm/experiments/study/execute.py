"""Train a list of runs on a pool of workers. Each dataset is tokenised once, for all of them."""

import math
import pickle
import shutil
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tidnorm._core.errors import TidnormError
from tidnorm.experiments.study.plan import Job
from tidnorm.experiments.study.pool import Pool
from tidnorm.experiments.study.store import Store

MAX_FAILURES_IN_A_ROW = 20


class Ended(NamedTuple):
    job: Job
    run: dict[str, Any] | None
    error: str | None


def _prepare(job: Job) -> bytes:
    from tidnorm.experiments.tasks import prepare

    # As bytes, so that the parent passes it on without importing torch.
    return pickle.dumps(prepare(job.source.read(job.settings.image_size), job.settings))


def _warm_up(job: Job) -> None:
    """Spend the wait for the first dataset on what a worker's first run would have to do."""
    import torch

    import tidnorm.experiments.run  # noqa: F401

    if job.settings.device != "cpu" and torch.cuda.is_available():
        torch.zeros(1, device="cuda")


def _train(job: Job, pickled: bytes, folder: Path) -> dict[str, Any]:
    from tidnorm.experiments.run import run

    prepared = pickle.loads(pickled)
    return run(prepared, job.settings, folder) | {"notes": prepared.notes}


def _data_key(job: Job) -> Hashable:
    return job.source, job.settings.data_key


def execute(jobs: list[Job], store: Store, workers: int, minutes: float | None) -> Iterator[Ended]:
    """Store each run as it ends, and yield it. Runs cut short by `minutes` keep their checkpoints."""
    deadline = time.monotonic() + (math.inf if minutes is None else 60 * minutes)
    queue, failures = _Queue(jobs), 0
    with Pool(min(workers, len(jobs))) as pool:
        started = False
        while (left := deadline - time.monotonic()) > 0:
            while pool.has_room and (job := queue.take()):
                if (prepared := queue.prepared.get(_data_key(job))) is None:
                    pool.submit((job, _prepare), _prepare, job)
                else:
                    pool.submit((job, _train), _train, job, prepared, store.checkpoint_folder(job.key))
            while not started and pool.has_room:
                pool.submit((jobs[0], _warm_up), _warm_up, jobs[0])
            started = True
            if not pool.busy:
                return
            for (job, function), value, error in pool.finished(min(left, 60)):
                if function is _warm_up:  # A run will meet the same error, and report it.
                    continue
                failures = 0 if error is None else failures + 1
                if failures == MAX_FAILURES_IN_A_ROW:
                    raise TidnormError(f"Stopped after {failures} failures in a row. The last: {error}")
                if function is _prepare:
                    yield from (Ended(lost, None, error) for lost in queue.data_ready(job, value))
                    continue
                if error is None:
                    store.write_run(job.key, job.data, value)
                    shutil.rmtree(store.checkpoint_folder(job.key), ignore_errors=True)
                queue.done(job)
                yield Ended(job, value, error)


class _Queue:
    """Hands out the first job whose data is ready, or whose data nobody is preparing yet."""

    def __init__(self, jobs: list[Job]) -> None:
        self.prepared: dict[Hashable, bytes] = {}
        self._waiting = list(jobs)
        self._preparing: set[Hashable] = set()
        self._users = Counter(map(_data_key, jobs))

    def take(self) -> Job | None:
        for index, job in enumerate(self._waiting):
            if (key := _data_key(job)) in self.prepared:
                return self._waiting.pop(index)
            if key not in self._preparing:
                self._preparing.add(key)
                return job
        return None

    def data_ready(self, job: Job, prepared: bytes | None) -> list[Job]:
        """Take the prepared data. If there is none, drop and return the jobs that needed it."""
        key = _data_key(job)
        if prepared is not None:
            self.prepared[key] = prepared
            return []
        lost = [other for other in self._waiting if _data_key(other) == key]
        self._waiting = [other for other in self._waiting if _data_key(other) != key]
        return lost

    def done(self, job: Job) -> None:
        key = _data_key(job)
        self._users[key] -= 1
        if not self._users[key]:
            del self.prepared[key]
