"""Which files of a folder are the training, validation and test data."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tidnorm._core.errors import InputError
from tidnorm.formats.text import bare_name, some

SPLITS = ("train", "valid", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "devel", "testa"), "valid"),
    **dict.fromkeys(("test", "testing", "tst", "testb"), "test"),
}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?|classes\.txt|.*\.(md|py|sh|toml)")
_LANGUAGE = re.compile(r"[._-]([a-z]{2,3}|source|target)(?:\.txt)?$")
_FORMATS = {"txt", "csv", "tsv", "tab", "tar", "tgz", "zip", "bio", "iob", "raw", "bak", "xz", "jpg", "png"}


def is_hidden(name: str) -> bool:
    """What file managers, editors and archivers leave behind."""
    return name.startswith((".", "~$")) or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def is_archive(path: Path) -> bool:
    return bare_name(path).endswith((".tar", ".tgz", ".tar.bz2", ".tar.xz"))


def _names(files: list[Path]) -> str:
    return some(path.name for path in files)


def _split_of(path: Path) -> str | None:
    words = [bare_name(path)] if path.is_dir() else re.findall(r"[a-z]+", bare_name(path))
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def find_splits(path: Path, notes: list[str]) -> dict[str, list[Path]]:
    """The files of each split that exists, training first. Data without splits counts as training data."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of train, valid and test files, or one file.")
    if not path.is_dir():
        return {"train": [path]}
    found: dict[str | None, list[Path]] = defaultdict(list)
    for entry in sorted(path.iterdir()):
        if not is_hidden(entry.name) and not _NOT_DATA.fullmatch(bare_name(entry)):
            found[_split_of(entry)].append(entry)
    others = found.pop(None, [])
    if found:
        if unread := [entry for entry in others if entry.is_file()]:
            notes.append(f"Did not read {_names(unread)}: not named train, valid or test.")
        return {split: found[split] for split in SPLITS if split in found}
    if not others:
        raise InputError(f"{path} holds no data. Put train, valid and test files in it.")
    files = [entry for entry in others if not entry.is_dir()]
    return {"train": [path] if len(others) - len(files) > min(1, len(files)) else files}


def by_language(files: list[Path]) -> dict[str, Path]:
    """Files named like `train.de` and `train.en`, by language. Empty unless each has its own."""
    matches = [_LANGUAGE.search(bare_name(path)) for path in files]
    found = {match[1]: path for match, path in zip(matches, files, strict=True) if match}
    return found if len(found) == len(files) and _FORMATS.isdisjoint(found) else {}


def into_english(languages: Iterable[str]) -> list[str]:
    """Source before target: English last, and otherwise by the alphabet."""
    return sorted(languages, key=lambda name: (name == "en", name))


def one_file_each(splits: dict[str, list[Path]], language: str | None) -> dict[str, Path]:
    chosen = {}
    for split, files in splits.items():
        if len(files) > 1 and (language or "").lower() not in by_language(files):
            way_out = (
                "Choose a language with --source" if by_language(files) else "Keep one, or give its path"
            )
            raise InputError(f"{files[0].parent}: the {split} data could be {_names(files)}. {way_out}.")
        chosen[split] = files[0] if len(files) == 1 else by_language(files)[str(language).lower()]
    return chosen


def parallel_files(
    splits: dict[str, list[Path]], source: str | None, target: str | None
) -> tuple[dict[str, tuple[Path, Path]], tuple[str, str]]:
    """Each split's source and target file, and their languages."""
    first = next(iter(splits.values()))
    if len(splits) == len(first) == 1:  # Given one side, find the other.
        stem = _LANGUAGE.sub("", bare_name(first[0]))
        source = source or next((name for name in by_language(first) if name != target), None)
        first = [
            path for path in sorted(first[0].parent.iterdir()) if _LANGUAGE.sub("", bare_name(path)) == stem
        ]
        splits = {"train": first}
    given = [name.lower() for name in (source, target) if name]
    free = into_english(set(by_language(first)) - set(given))
    if len(given) < 2 and len(given) + len(free) != 2:
        raise InputError(
            f"{first[0].parent}: cannot tell the two languages from {_names(first)}. Name "
            "the files like train.de and train.en, and choose among them with --source and --target."
        )
    languages = (source.lower() if source else free.pop(0), target.lower() if target else free.pop(0))
    if languages[0] == languages[1]:
        raise InputError(f"--source and --target are both {source!r}. Give two languages.")
    pairs = {}
    for split, files in splits.items():
        sides = by_language(files)
        if missing := [name for name in languages if name not in sides]:
            raise InputError(
                f"{files[0].parent}: no {split} file for {some(missing)} among {_names(files)}. "
                "Add it, or check --source and --target."
            )
        pairs[split] = sides[languages[0]], sides[languages[1]]
    return pairs, languages
