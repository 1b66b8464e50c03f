"""How a command ends when it cannot finish: one message, a non-zero status and no traceback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer import Exit, echo
from typer.core import TyperGroup

from tidnorm._core.errors import TidnormError
from tidnorm.report.text import visible

_INTERRUPTED = 130  # What a shell reports for Ctrl-C.


def tell(message: object) -> None:
    """Print to standard error. A message may quote the user's files and their names."""
    echo(f"tidnorm: {visible(str(message))}", err=True)


class Interruptible(TyperGroup):
    """Typer answers Ctrl-C in silence. Work that can be resumed says so in its KeyboardInterrupt."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            tell(str(interrupt) or "Interrupted.")
            raise Exit(_INTERRUPTED) from None


@contextmanager
def errors_explained() -> Iterator[None]:
    try:
        try:
            yield
        finally:
            _flush()
    except BrokenPipeError:  # The reader, such as `head`, has what it wanted.
        sys.exit(1)
    except (TidnormError, OSError) as error:
        tell(error)
        sys.exit(1)
    except MemoryError:
        tell("Out of memory. Use a smaller model or a part of the data.")
        sys.exit(1)


def _flush() -> None:
    """Left to the interpreter's exit, a failure to write the output would be reported as a crash."""
    if sys.stdout is None:
        return
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise TidnormError(f"Cannot write the output: {error.strerror}.") from error
