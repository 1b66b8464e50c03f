"""Fill in the splits that have no file, and check that the whole can be trained on."""

import zlib
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain
from typing import Any

from tidnorm._core.errors import InputError
from tidnorm.formats.examples import Dataset, Splits
from tidnorm.formats.layout import SPLITS
from tidnorm.formats.tags import has_prefixes
from tidnorm.formats.text import some

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 5_000
MAX_LABELS = 10_000
_FOR_PAIRS = "pass --task translate if the columns are translations"


def split_examples(name: str, task: str, examples: list[Any]) -> Dataset:
    """Split examples that come from no file, as a lone file's would be."""
    dataset = assemble(name, task, {"train": examples}, [], where=name)
    return replace(dataset, notes=[], spans=task == "tag" and has_prefixes(Counter(dataset.labels)))


def assemble(name: str, task: str, splits: Splits, notes: list[str], *, where: object) -> Dataset:
    present = [split for split in SPLITS if split in splits]
    if empty := [split for split in present if not splits[split]]:
        raise InputError(f"{where}: the {empty[0]} data holds no example. Fill it or remove it.")
    if present[0] != "train":
        notes.append(f"There is no training file, so the {present[0]} file takes its place.")
    given = {"train": splits[present[0]], **{split: splits[split] for split in present[1:]}}
    parts = {
        split: examples if task == "lm" else _in_hash_order(examples) for split, examples in given.items()
    }
    _check_labels(task, parts["train"], where)
    missing = ["valid", "test"] if len(parts) == 1 else [] if "valid" in parts else ["valid"]
    if missing:
        parts |= _hold_out(parts["train"], missing, task, where)
        counts = " and ".join(f"{len(parts[split]):,} for {split}" for split in missing)
        notes.append(f"Of the training examples, held out {counts}.")
    labels = _report_labels(task, parts, notes, where)
    return Dataset(name, task, parts["train"], parts["valid"], parts.get("test", []), labels, notes)


def _in_hash_order(examples: list[Any]) -> list[Any]:
    """A shuffle that ignores the order in the file, and keeps copies together, so in the same split."""

    def key(example: Any) -> tuple[int, Any]:
        content, answer = example
        content = " ".join(content) if isinstance(content, list) else content
        return zlib.crc32(content.encode() if isinstance(content, str) else content.tobytes()), answer

    return sorted(examples, key=key)


def _hold_out(examples: list[Any], names: list[str], task: str, where: object) -> Splits:
    """Take the same share from the end of each class."""
    share = min(HELD_OUT_SHARE, MAX_HELD_OUT / len(examples))
    classes = defaultdict(list)
    for index, example in enumerate(examples):
        classes[example.label if task in ("classify", "image") else None].append(index)
    home = ["train"] * len(examples)
    for indices in classes.values():
        count = max(1, round(share * len(indices))) if len(indices) > len(names) else 0
        for name in reversed(names):
            for _ in range(count):
                home[indices.pop()] = name
    if names[0] not in home:
        unit = {"tag": "sentences", "lm": "lines", "translate": "pairs"}.get(task, "examples of a class")
        hint = {"tag": ", with a blank line after each", "classify": f", or {_FOR_PAIRS}"}.get(task, "")
        raise InputError(
            f"{where} has too few {unit} to hold some out for scoring. "
            f"Give it {len(names) + 1} or more{hint}."
        )
    return {
        name: [example for example, split in zip(examples, home, strict=True) if split == name]
        for name in ("train", *names)
    }


def _count_labels(task: str, examples: list[Any]) -> Counter[str]:
    if task == "tag":
        return Counter(chain.from_iterable(example.tags for example in examples))
    return Counter(example.label for example in examples) if task in ("classify", "image") else Counter()


def _check_labels(task: str, train: list[Any], where: object) -> None:
    counts = _count_labels(task, train)
    if len(counts) == 1:
        raise InputError(
            f"{where}: the training data has only one class, {some(counts)}. Add examples of another"
            + ("." if task == "image" else ", or check --label-column.")
        )
    if len(counts) > MAX_LABELS or len(counts) > max(20, counts.total() / 2):
        raise InputError(
            f"{where}: {len(counts):,} different labels, such as {some(list(counts)[:3])}, are too many to "
            f"learn (the limit is {MAX_LABELS:,}, and one for two examples). "
            f"Check --label-column, or {_FOR_PAIRS}."
        )


def _report_labels(task: str, parts: Splits, notes: list[str], where: object) -> list[str]:
    counts = {split: _count_labels(task, examples) for split, examples in parts.items()}
    train = counts.pop("train")
    for split, found in counts.items():
        if not (unseen := sorted(found.keys() - train.keys())):
            continue
        if len(unseen) == len(found):
            raise InputError(
                f"{where}: the {split} data has the labels {some(unseen)}, the training data "
                f"{some(sorted(train))}. Give them the same labels, in the same column."
            )
        notes.append(
            f"The {split} data has labels unseen in training: {some(unseen)}. "
            f"Their {sum(found[label] for label in unseen):,} uses stay in, and count as errors."
        )
    if task != "tag" and (single := sorted(label for label, count in train.items() if count == 1)):
        notes.append(f"Only one training example has the label {some(single)}.")
    return sorted(set(train).union(*counts.values()))
