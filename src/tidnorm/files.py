"""Atomic writes: a kill or a full disk leaves the earlier content, never half of the new."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from tidnorm.errors import TidnormError


@contextmanager
def atomic_path(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an unused path that becomes `target` if the block ends well.

    Write a file there, or make a folder. A file replaces an existing file; a folder replaces only
    an empty one.
    """
    target = Path(target).resolve()
    draft = target.with_name(f".partial-{uuid4().hex[:8]}{target.suffix}")
    if blocker := next((parent for parent in target.parents if parent.is_file()), None):
        raise TidnormError(f"Cannot write {target}: {blocker} is a file, not a folder.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(target)
    except OSError as error:
        raise TidnormError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        elif draft.exists():
            draft.unlink()


def write_text(target: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(target) as draft:
        draft.write_text(text, encoding="utf-8", newline="")
