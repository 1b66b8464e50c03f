"""The files of one kind in a folder or a tar. A tar is read, never unpacked."""

import io
import os
import tarfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from tidnorm._core.errors import InputError
from tidnorm.formats.layout import is_archive, is_hidden
from tidnorm.formats.text import open_bytes, some


class Kind(NamedTuple):
    plural: str
    formats: str
    suffixes: tuple[str, ...]
    most_bytes: int


class Member(NamedTuple):
    name: str  # Within the folder or the tar.
    place: str  # For a message.
    file: IO[bytes]  # Open until the next member is asked for.


def members(path: str | os.PathLike[str], kind: Kind, notes: list[str] | None = None) -> Iterator[Member]:
    """One file, or all those of that kind in a folder or a tar."""
    path = Path(path)
    if not path.is_dir() and not is_archive(path):
        with open_bytes(path) as file:
            yield Member(path.name, str(path), file)
        return
    others, found = [], False
    for raw_name, file in _folder_files(path) if path.is_dir() else _archive_files(path, kind.most_bytes):
        name = unicodedata.normalize("NFC", raw_name).encode(errors="backslashreplace").decode()
        if any(map(is_hidden, PurePosixPath(name).parts)):
            continue
        if name.lower().endswith(kind.suffixes):
            found = True
            yield Member(name, f"{path / name.lstrip('/')}", file)
        else:
            others.append(name)
    if not found:
        holds = f"only {some(others)}" if others else "no files"
        raise InputError(f"{path} holds {holds}, where {kind.plural} ({kind.formats}) were expected.")
    if others and notes is not None:
        notes.append(f"{path.name}: left out {some(others)}, which are not {kind.plural}.")


def _folder_files(folder: Path) -> Iterator[tuple[str, IO[bytes]]]:
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            raise InputError(f"{parent} links to a folder that is already read. Remove the link.")
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        for path in (Path(parent, name) for name in sorted(names)):
            with open_bytes(path) as file:
                yield path.relative_to(folder).as_posix(), file


def _archive_files(path: Path, most_bytes: int) -> Iterator[tuple[str, IO[bytes]]]:
    try:
        # tarfile takes a cut inside a header for the end.
        if path.suffix.lower() == ".tar" and path.stat().st_size % tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it ends inside a block")
        with open_bytes(path) as file, tarfile.open(fileobj=file) as archive:
            for member in archive:
                if member.issym() or member.islnk():
                    raise InputError(f"{path} holds a link, {member.name!r}. Pack the files themselves.")
                if content := archive.extractfile(member):
                    yield member.name, io.BytesIO(content.read(min(member.size, most_bytes + 1)))
    except (tarfile.TarError, EOFError) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"{path} is not a whole tar file ({cause}). Copy or pack it again.") from error
