"""One spelling for each label, and names for numbered classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

from tidnorm._core.errors import InputError
from tidnorm.formats.text import bare_name, read_lines, some, squeeze

CLASS_NAMES_FILE = "classes.txt"


@lru_cache(maxsize=2**14)
def label_key(label: str) -> str:
    """A label without its case, its spacing, a final period, or the `.0` of a whole number."""
    key = squeeze(unicodedata.normalize("NFKC", label)).casefold()
    return re.sub(r"(?<=\w)\.$|(?<=\d)\.0+$", "", key)


def common_spellings(
    counts: Counter[str], notes: list[str], distinct: Collection[str] = ()
) -> dict[str, str]:
    """Map each label to the commonest of its spellings. Those in `distinct` stay as they are."""
    groups = defaultdict(list)
    for label in sorted(counts, key=lambda label: (label not in distinct, -counts[label], label)):
        groups[label_key(label)].append(label)
    spelling = {
        label: label if label in distinct else squeeze(group[0])
        for group in groups.values()
        for label in group
    }
    spelling = {label: re.sub(r"^(-?\d+)\.0+$", r"\1", common) for label, common in spelling.items()}
    if changed := [label for label in spelling if spelling[label] != label]:
        notes.append(f"Read {some(changed)} as {some(spelling[label] for label in changed)}.")
    return spelling


def class_names(folder: Path, labels: Collection[str]) -> dict[str, str]:
    """Names for numbered classes, from the folder's `classes.txt`. Empty if either is missing."""
    path = next((path for path in sorted(folder.iterdir()) if bare_name(path) == CLASS_NAMES_FILE), None)
    if path is None or not all(re.fullmatch(r"\d{1,9}", label_key(label)) for label in labels):
        return {}
    names = [line for line in read_lines(path) if line]
    numbers = {label: int(label_key(label)) for label in labels}
    first, last = min(numbers.values()), max(numbers.values())
    start = min(first, 1)
    if last - start >= len(names) or len(set(names)) < len(names):
        raise InputError(
            f"{path} names {len(set(names))} different classes in {len(names)} lines, but the labels run "
            f"from {first} to {last}. Give each class a line of its own, or remove the file."
        )
    if start == 1 and last < len(names):
        raise InputError(
            f"{path} names {len(names)} classes, but the labels run only from {first} to {last}, so they "
            "could count from 0 or from 1. Remove the unused names at its end, or the file."
        )
    return {label: names[number - start] for label, number in numbers.items()}
