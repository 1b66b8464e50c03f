"""Progress on standard error: a bar on a terminal, and now and then a line in a log."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_bar(title: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of pieces done."""
    console, last = Console(stderr=True), time.monotonic()
    live = console.is_terminal or console.is_jupyter
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not (shown and live), transient=True) as bar:
        task = bar.add_task(title, total=total)

        def update(done: int) -> None:
            nonlocal last
            bar.update(task, completed=done)
            if shown and not live and time.monotonic() - last >= SECONDS_BETWEEN_LINES:
                left, last = bar.tasks[0].time_remaining, time.monotonic()
                rest = f", about {math.ceil(left / 60)} min left" if left else ""
                print(f"{title}: {done}/{total}{rest}", file=sys.stderr)

        yield update
