"""Pictures from a folder or a tar, each cropped to a square and scaled. A tar is read, never unpacked."""

import io
import os
import tarfile
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING

from tidnorm._core.errors import InputError
from tidnorm.formats.examples import Picture, Splits
from tidnorm.formats.labels import common_spellings
from tidnorm.formats.layout import SPLIT_NAMES, is_archive, is_hidden
from tidnorm.formats.text import open_bytes, some

if TYPE_CHECKING:
    import numpy as np

MAX_PICTURE_BYTES = 100 * 2**20
MAX_PICTURE_PIXELS = 80_000_000
MAX_TOTAL_BYTES = 2**31
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")


def _decode(file: IO[bytes], name: str, size: int) -> "np.ndarray":
    import numpy as np
    from PIL import Image, ImageOps

    try:
        data = file.read(MAX_PICTURE_BYTES + 1)
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if len(data) > MAX_PICTURE_BYTES or image.width * image.height > MAX_PICTURE_PIXELS:
            raise ValueError(f"over {MAX_PICTURE_BYTES:,} bytes or {MAX_PICTURE_PIXELS:,} pixels")
        image.draft(None, (2 * size, 2 * size))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Converting would clip 16-bit greys to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        return np.array(image if image.size == (size, size) else ImageOps.fit(image, (size, size)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"Cannot read {name} as a picture ({cause}). Replace or remove it.") from error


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


def _archive_files(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    try:
        # tarfile takes a cut inside a header for the end.
        if path.suffix.lower() == ".tar" and path.stat().st_size % tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it ends inside a block")
        with open_bytes(path) as file, tarfile.open(fileobj=file) as archive:
            for member in archive:
                if member.issym() or member.islnk():
                    raise InputError(f"{path} holds a link, {member.name!r}. Pack the files themselves.")
                if content := archive.extractfile(member):
                    yield member.name, io.BytesIO(content.read(min(member.size, MAX_PICTURE_BYTES + 1)))
    except (tarfile.TarError, EOFError) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"{path} is not a whole tar file ({cause}). Copy or pack it again.") from error


def read_pictures(
    path: str | os.PathLike[str], size: int, notes: list[str] | None = None
) -> Iterator[tuple[str, "np.ndarray"]]:
    """Stream the names and pixels of one picture, or of all those in a folder or a tar."""
    path = Path(path)
    if not path.is_dir() and not is_archive(path):
        with open_bytes(path) as file:
            yield path.name, _decode(file, str(path), size)
        return
    others, found = [], False
    for raw_name, file in _folder_files(path) if path.is_dir() else _archive_files(path):
        name = unicodedata.normalize("NFC", raw_name).encode(errors="backslashreplace").decode()
        if any(map(is_hidden, PurePosixPath(name).parts)):
            continue
        if name.lower().endswith(IMAGE_SUFFIXES):
            found = True
            yield name, _decode(file, f"{path / name.lstrip('/')}", size)
        else:
            others.append(name)
    if not found:
        holds = f"only {some(others)}" if others else "no files"
        raise InputError(
            f"{path} holds {holds}, where pictures (JPEG, PNG, WebP, TIFF, GIF, BMP) were expected."
        )
    if others and notes is not None:
        notes.append(f"{path.name}: left out {some(others)}, which are not pictures.")


def read_class_folders(sources: dict[str, Path], notes: list[str], size: int) -> Splits:
    """A picture's class is its first folder below the split's, or below the folders that all share."""
    splits: Splits = defaultdict(list)
    total = 0
    for split, path in sources.items():
        pictures = []
        for name, pixels in read_pictures(path, size, notes):
            pictures.append((PurePosixPath(name).parts[:-1], name, pixels))
            if (total := total + pixels.nbytes) > MAX_TOTAL_BYTES:
                raise InputError(
                    f"With {path}, the scaled pictures pass {MAX_TOTAL_BYTES:,} bytes. Use fewer."
                )
        levels = zip(*(folders[:-1] for folders, _, _ in pictures), strict=False)
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        for folders, name, pixels in pictures:
            if not folders:
                raise InputError(
                    f"{path / name} is in no class folder. Move it into the folder of its class."
                )
            inner = next((n for n, folder in enumerate(folders[:-1]) if folder.lower() in SPLIT_NAMES), None)
            own = split if inner is None or len(sources) > 1 else SPLIT_NAMES[folders[inner].lower()]
            splits[own].append((pixels, folders[shared if inner is None else inner + 1]))
    counts = Counter(label for rows in splits.values() for _, label in rows)
    # Two training folders are two classes, even if only their case differs.
    spelling = common_spellings(counts, notes, distinct={label for _, label in splits.get("train", ())})
    return {
        split: [Picture(pixels, spelling[label]) for pixels, label in rows] for split, rows in splits.items()
    }
