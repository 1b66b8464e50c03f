"""Pictures from a folder or a tar, upright and in RGB."""

import io
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from tidnorm._core.errors import InputError
from tidnorm.formats.collections import Kind, Member, members
from tidnorm.formats.examples import Picture, Splits
from tidnorm.formats.labels import common_spellings
from tidnorm.formats.layout import SPLIT_NAMES

if TYPE_CHECKING:
    import numpy as np
    import PIL.Image

MAX_PICTURE_BYTES = 100 * 2**20
MAX_PICTURE_PIXELS = 80_000_000
MAX_TOTAL_BYTES = 2**31
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")


PICTURES = Kind("pictures", "JPEG, PNG, WebP, TIFF, GIF, BMP", IMAGE_SUFFIXES, MAX_PICTURE_BYTES)


def decode_picture(member: Member, size: int | None = None) -> "PIL.Image.Image":
    """A large JPEG is read no finer than a square of `size` needs."""
    import numpy as np
    from PIL import Image, ImageOps

    try:
        data = member.file.read(MAX_PICTURE_BYTES + 1)
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if len(data) > MAX_PICTURE_BYTES or image.width * image.height > MAX_PICTURE_PIXELS:
            raise ValueError(f"over {MAX_PICTURE_BYTES:,} bytes or {MAX_PICTURE_PIXELS:,} pixels")
        if size is not None:
            image.draft(None, (2 * size, 2 * size))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Converting would clip 16-bit greys to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(
            f"Cannot read {member.place} as a picture ({cause}). Replace or remove it."
        ) from error


def read_pictures(
    path: str | os.PathLike[str], size: int, notes: list[str] | None = None
) -> Iterator[tuple[str, "np.ndarray"]]:
    """Stream the names and pixels of one picture or many, each cropped to a square and scaled."""
    import numpy as np
    from PIL import ImageOps

    for member in members(path, PICTURES, notes):
        image = decode_picture(member, size)
        yield (
            member.name,
            np.array(image if image.size == (size, size) else ImageOps.fit(image, (size, size))),
        )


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
