"""Worker processes that end with their parent, and fail one at a time.

The standard executor will not do: one crashed worker fails every task, and a failed CUDA call spoils its
process for the tasks that follow.
"""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

from tidnorm._core.errors import TidnormError


class Outcome(NamedTuple):
    tag: Any
    value: Any
    error: str | None


def _serve(connection: Connection, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ.setdefault(name, str(threads))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = connection.recv()
            reply: tuple[Any, str | None]
            try:
                reply = function(*arguments), None
            except (TidnormError, OSError) as error:
                reply = None, str(error)
            except Exception:
                reply = None, traceback.format_exc().strip()
            connection.send(reply)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """Runs a task at a time in each of up to `size` processes, which share the machine's cores."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._processes: dict[Any, Any] = {}  # By connection.
        self.busy: dict[Any, Any] = {}  # The tag of each connection's task.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.kill()
        for connection in list(self._processes):
            self._retire(connection)

    @property
    def has_room(self) -> bool:
        return len(self.busy) < self._size

    def submit(self, tag: Any, function: Callable[..., Any], *arguments: Any) -> None:
        self._fill()
        connection = next(connection for connection in self._processes if connection not in self.busy)
        self.busy[connection] = tag
        with suppress(ConnectionError):  # `finished` reports a dead worker.
            connection.send((function, arguments))

    def finished(self, timeout: float | None) -> Iterator[Outcome]:
        """Wait for a task to end. A worker whose task failed is replaced."""
        ready: list[Any] = wait(list(self.busy), timeout)
        for connection in ready:
            tag = self.busy.pop(connection)
            try:
                value, error = connection.recv()
            except (EOFError, ConnectionError):
                code = self._retire(connection)
                value, error = (
                    None,
                    f"Its process ended with code {code}. If memory ran out, use fewer --workers.",
                )
            if error is not None and connection in self._processes:
                self._retire(connection)
            yield Outcome(tag, value, error)

    def _fill(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        while len(self._processes) < self._size:
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, max(1, _cores() // self._size)), daemon=True
            )
            # A process inherits an ignored signal, so Ctrl-C is quiet while it starts, too.
            main = threading.current_thread() is threading.main_thread()
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN) if main else None
            try:
                process.start()
            finally:
                if handler is not None:
                    signal.signal(signal.SIGINT, handler)
            theirs.close()
            self._processes[ours] = process

    def _retire(self, connection: Any) -> int:
        process = self._processes.pop(connection)
        process.kill()
        process.join()
        connection.close()
        return int(process.exitcode)
