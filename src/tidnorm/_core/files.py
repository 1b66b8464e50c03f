"""Writes that a kill or a full disk cannot leave half done, and reads of what tidnorm wrote."""

import json
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4
from zlib import crc32

import psutil

from tidnorm._core.errors import InputError, TidnormError

_DRAFT = f".partial-{crc32(socket.gethostname().encode()):08x}"
_JOURNAL = ".journal"


@contextmanager
def _draft(folder: Path, target: Path) -> Iterator[Path]:
    """An unused path in the folder, named after this process so that `tidy` knows when it is abandoned."""
    draft = folder / f"{_DRAFT}-{os.getpid()}-{uuid4().hex[:8]}{target.suffix}"
    if blocker := next((parent for parent in draft.parents if parent.is_file()), None):
        raise TidnormError(f"Cannot write {target}: {blocker} is a file, not a folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield draft
    except OSError as error:
        raise TidnormError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        _undo(draft)


@contextmanager
def atomic_path(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an unused path whose file replaces `target` if the block ends well."""
    target = Path(target).resolve()
    with _draft(target.parent, target) as draft:
        yield draft
        draft.replace(target)


@contextmanager
def atomic_files(folder: Path, last: str) -> Iterator[Path]:
    """Yield an empty folder whose files all move to `folder`, or none do. `last` marks them as whole."""
    folder = folder.resolve()
    is_new = not folder.exists()
    tidy(folder.parent if is_new else folder)
    with _draft(folder.parent if is_new else folder, folder / last) as draft:
        draft.mkdir()
        yield draft
        if is_new:
            draft.replace(folder)
            return
        files = sorted(draft.iterdir(), key=lambda file: file.name == last)
        (draft / _JOURNAL).write_text(json.dumps({file.name: _identity(file) for file in files}))
        for file in files:
            file.replace(folder / file.name)


def tidy(folder: Path) -> None:
    """Take back the unfinished writes of this machine's killed processes."""
    for draft in folder.glob(f"{_DRAFT}-*"):
        if not psutil.pid_exists(int(draft.name.split("-")[2])):
            _undo(draft)


def _undo(draft: Path) -> None:
    with suppress(OSError, ValueError):  # Without a whole journal, no file has moved.
        journal = json.loads((draft / _JOURNAL).read_bytes())
        for name in journal if any((draft / name).exists() for name in journal) else ():
            if (moved := draft.parent / name).exists() and _identity(moved) == journal[name]:
                _remove(moved)
    _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def _identity(file: Path) -> list[int]:
    return [file.stat().st_size, file.stat().st_mtime_ns]


def write_text(target: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(target) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


@contextmanager
def reading(path: Path, way_out: str, *damage: type[Exception]) -> Iterator[None]:
    """Name the file in any failure to read it or to make sense of it."""
    damage += (ValueError, KeyError, TypeError)
    try:
        yield
    except TidnormError:
        raise
    except OSError as error:
        cause = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
        raise InputError(f"{path} {cause}. {way_out}") from error
    except damage as error:
        raise InputError(f"{path} is cut short or damaged ({error!r:.200}). {way_out}") from error


def versioned(content: dict[str, Any], newest: int, path: Path) -> dict[str, Any]:
    if content["version"] > newest:
        raise InputError(
            f"{path} was written by a newer tidnorm: its format is version {content['version']}, "
            f"and this one reads up to {newest}. Upgrade tidnorm."
        )
    return content
