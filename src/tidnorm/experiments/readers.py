"""From a path to a dataset: find the splits, tell the task, and call its reader."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tidnorm._core.errors import InputError
from tidnorm.formats.classification import read_labelled
from tidnorm.formats.conll import TAGGING_SUFFIXES, looks_tagged, read_tagged
from tidnorm.formats.corpora import read_pair_table, read_parallel, read_prose
from tidnorm.formats.examples import TASKS, Dataset, Splits
from tidnorm.formats.images import read_class_folders
from tidnorm.formats.layout import (
    by_language,
    find_splits,
    is_archive,
    one_file_each,
    parallel_files,
)
from tidnorm.formats.rows import JSON_SUFFIXES, TABLE_SUFFIXES, find_separator
from tidnorm.formats.splits import assemble
from tidnorm.formats.text import read_head, suffix_of

_UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".zip", ".docx", ".pdf")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Examples hold no cycles, and searching millions of them for some takes a third of the time."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


@_collector_paused()
def read_dataset(
    path: str | os.PathLike[str],
    task: str | None = None,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    source: str | None = None,
    target: str | None = None,
    image_size: int = 32,
) -> Dataset:
    """Read a folder of train, valid and test files, or split one file.

    Columns are given by name or by number from 1, and languages by the ends of their files' names.
    Whatever is inferred, merged or left out is told in the dataset's notes.
    """
    path = Path(path)
    if task is not None and task not in TASKS:
        raise InputError(f"--task is {task!r}. Choose from {', '.join(TASKS)}.")
    notes: list[str] = []
    found = find_splits(path, notes)
    task = task or _task_of(found, translating=bool(source or target), labelled=label_column is not None)
    languages, spans = None, False
    if task == "translate":
        splits, languages = _read_pairs(found, notes, source, target)
        notes.append(f"Translating from {languages[0]} to {languages[1]}.")
    else:
        files = one_file_each(found, source)
        if task == "image":
            splits = read_class_folders(files, notes, image_size)
        elif task == "tag":
            splits, spans = read_tagged(files, notes, text_column, label_column)
        elif task == "classify":
            splits = read_labelled(files, notes, text_column, label_column)
        else:
            splits = {split: read_prose(file, notes, text_column) for split, file in files.items()}
    name = path.resolve().name if path.is_dir() else path.name.partition(".")[0] or path.name
    dataset = assemble(name.encode(errors="replace").decode(), task, splits, notes, where=path)
    return replace(dataset, languages=languages, spans=spans)


def _task_of(found: dict[str, list[Path]], *, translating: bool, labelled: bool) -> str:
    files = next(iter(found.values()))
    path, suffix = files[0], suffix_of(files[0])
    if path.is_dir() or is_archive(path):
        return "image"
    if translating or len(by_language(files)) > 1:
        return "translate"
    if suffix in _UNREAD_SUFFIXES:
        raise InputError(f"{path}: {suffix} files are not read. Unpack it, or save it as CSV or plain text.")
    if suffix in JSON_SUFFIXES:
        return "classify"
    head = read_head(path)
    if head.startswith("__label__") and "\t" not in head:
        raise InputError(
            f"{path} is in fastText's format, which is not read. Put a tab between each label and its text."
        )
    if suffix in TAGGING_SUFFIXES or looks_tagged(head, path):
        return "tag"
    separator = find_separator(head)
    tabular = (
        separator and separator.share > 0.8 and (separator.character == "\t" or separator.repetition > 3)
    )
    return "classify" if suffix in TABLE_SUFFIXES or tabular or labelled else "lm"


def _read_pairs(
    found: dict[str, list[Path]], notes: list[str], source: str | None, target: str | None
) -> tuple[Splits, tuple[str, str]]:
    if all(len(files) == 1 and not by_language(files) for files in found.values()):
        tables = {split: read_pair_table(files[0], notes, source, target) for split, files in found.items()}
        first, *others = (names for _, names in tables.values())
        if first[::-1] in others:
            raise InputError(
                f"The files order their columns differently. Pass --source {first[0]} or {first[1]}."
            )
        return {split: pairs for split, (pairs, _) in tables.items()}, first
    sides, languages = parallel_files(found, source, target)
    return {split: read_parallel(*files, notes) for split, files in sides.items()}, languages
