"""Progress on standard error: a bar on a terminal, and now and then a line in a log."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

SECONDS_BETWEEN_LINES = 30
_WORTH_OF_A_FORECAST = 0.03  # As a share of the whole.


@contextmanager
def progress_bar(
    title: str, total: float, shown: bool, start: float = 0, forecast: float | None = None
) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with the amount done. A `forecast` of all the seconds is shown at once."""
    console, began = Console(stderr=True), time.monotonic()
    live, last = console.is_terminal or console.is_jupyter, began if forecast is None else -math.inf
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[left]}"
    with Progress(*columns, console=console, disable=not (shown and live), transient=True) as bar:
        task = bar.add_task(title, total=total, left="")

        def update(done: float) -> None:
            nonlocal last
            now, worth = time.monotonic(), 0 if forecast is None else _WORTH_OF_A_FORECAST
            share = (done - start) / total + worth
            seconds = (now - began + worth * (forecast or 0)) / share * (1 - done / total) if share else 0
            left = f"about {seconds / 60:.0f} min left" if seconds > 90 else f"about {seconds:.0f} s left"
            bar.update(task, completed=done, left=left)
            if shown and not live and now - last >= SECONDS_BETWEEN_LINES:
                print(f"{title}: {done / total:.0%}, {left}", file=sys.stderr)
                last = now

        if forecast is not None and start < total:
            update(start)
        yield update
