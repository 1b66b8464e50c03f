"""The datasets that a study names."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tidnorm._core.errors import InputError
from tidnorm.experiments.readers import read_dataset
from tidnorm.experiments.study.spec import BUILT_IN_DATA, READER_OPTIONS, Options
from tidnorm.formats import Dataset
from tidnorm.formats.docstrings import docstring_dataset


@dataclass(frozen=True)
class Source:
    """How to read a dataset, in any process."""

    path: Path | None  # None for the built-in data.
    options: tuple[tuple[str, str], ...]

    def read(self, image_size: int = 32) -> Dataset:
        if self.path is None:
            return docstring_dataset()
        return read_dataset(self.path, image_size=image_size, **dict(self.options))


def find_source(name: str, options: Options, root: Path) -> Source:
    reader = {key: str(options[key]) for key in READER_OPTIONS if key in options}
    path = root / reader.pop("path", name)
    if path.exists():
        return Source(path, tuple(reader.items()))
    if name != BUILT_IN_DATA or "path" in options:
        raise InputError(f"{path} does not exist. Give the folder that holds {name!r} with --data.")
    return Source(None, ())


def summarise(source: Source) -> dict[str, Any]:
    """Read the data to check it. Its digest keeps runs on other data from passing for runs on this."""
    dataset, digest = source.read(), hashlib.sha256()
    splits = {"train": dataset.train, "valid": dataset.valid, "test": dataset.test}
    for examples in splits.values():
        for example in examples:
            for part in [example] if isinstance(example, str) else example:
                content = "\n".join(part) if isinstance(part, list) else part
                digest.update((content.encode() if isinstance(content, str) else content.tobytes()) + b"\0")
        digest.update(b"\1")
    sizes = {split: len(examples) for split, examples in splits.items()}
    return {"task": dataset.task, "sizes": sizes, "notes": dataset.notes, "digest": digest.hexdigest()[:16]}
