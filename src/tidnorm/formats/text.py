"""Bytes to text: UTF-8, plain or gzipped, with any line ends."""

import gzip
import io
import os
import sys
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from tidnorm._core.errors import InputError

MAX_FILE_BYTES = 2**30
MAX_LINE_CHARACTERS = 1_000_000


def bare_name(path: Path) -> str:
    """The file's name in lower case, without `.gz`."""
    return path.name.lower().removesuffix(".gz")


def suffix_of(path: Path) -> str:
    return Path(bare_name(path)).suffix


def some(items: Iterable[object], most: int = 5) -> str:
    """List the first few items for a message, cut short and with control characters escaped."""
    items = list(items)
    shown = ", ".join(
        repr(f"{item[:40]}..." if isinstance(item, str) and len(item) > 43 else item) for item in items[:most]
    )
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes] | Any]:
    """Open a file, through gzip if its name says so. Failures to read it name the file."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Copy or compress it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def _decoded(file: IO[bytes]) -> io.TextIOWrapper:
    # Bad bytes become surrogates, so that `_checked` can name their line.
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")


def _checked(text: str, name: object, first_line: int = 1) -> str:
    bad = text.find("\0")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line = first_line + text.count("\n", 0, bad)
        raise InputError(
            f"{name}, line {line}: this is not UTF-8 text (another encoding, a NUL or a binary file). "
            'Save it as UTF-8; in a spreadsheet, as "CSV UTF-8".'
        )
    return unicodedata.normalize("NFC", text)


def read_text(path: Path) -> str:
    """A whole file that is not blank, with `\\n` for every line end."""
    with open_bytes(path) as file:
        data = b"" if (too_large := path.stat().st_size > MAX_FILE_BYTES) else file.read(MAX_FILE_BYTES + 1)
    if too_large or len(data) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} holds over {MAX_FILE_BYTES:,} bytes, the limit for a file. Use a part of it."
        )
    text = _checked(_decoded(io.BytesIO(data)).read(), path)
    if not text or text.isspace():
        raise InputError(f"{path} is empty. Fill it or remove it.")
    return text


def read_head(path: Path, characters: int = 200_000) -> str:
    """The first lines of a file, to tell its format by."""
    with open_bytes(path) as file:
        text = _checked(_decoded(file).read(characters), path)
    return text if len(text) < characters else text.rpartition("\n")[0]


def read_lines(path: str | os.PathLike[str] | None, tabs: bool = False) -> Iterator[str]:
    """Stream a file's lines, or standard input's, with single spaces between words. Blank ones count.

    With `tabs`, one tab stays wherever tabs separate two texts.
    """
    name = "standard input" if path is None else path
    with nullcontext(sys.stdin.buffer) if path is None else open_bytes(Path(path)) as file:
        text = _decoded(file)
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                line = _checked(line.rstrip("\n"), name, number)
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{name}, line {number}: a line may hold {MAX_LINE_CHARACTERS:,} characters. "
                        "Break it into shorter lines."
                    )
                yield "\t".join(filter(None, map(squeeze, line.split("\t")))) if tabs else squeeze(line)
        finally:
            text.detach()  # Or collecting the wrapper would close standard input.


def squeeze(text: str) -> str:
    """Turn every run of white space into one space."""
    return " ".join(text.split())
