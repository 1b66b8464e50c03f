"""Labelled texts, from CSV, TSV or JSON Lines."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tidnorm._core.errors import InputError
from tidnorm.formats.columns import label_column, take_unfamiliar_header, text_columns
from tidnorm.formats.examples import Labelled, Splits
from tidnorm.formats.labels import class_names, common_spellings
from tidnorm.formats.tables import Table, read_table
from tidnorm.formats.text import some, squeeze


class _Columns(NamedTuple):
    texts: list[int]
    label: int


def read_labelled(
    files: dict[str, Path], notes: list[str], text_column: str | None, label_choice: str | None
) -> Splits:
    """Read each split. The first file decides which columns are read."""
    (first_split, first_path), *others = files.items()
    names = [*(text_column.split(",") if text_column else ()), *([label_choice] if label_choice else ())]
    first = read_table(first_path, notes, names)
    columns = _find_columns(first, notes, text_column, label_choice)
    used = [*columns.texts, columns.label]
    names = [first.header[index] for index in used] if first.header else names
    splits = {first_split: _examples(first, columns, notes)}
    for split, path in others:
        table = read_table(path, notes, names)
        if first.header and len(found := table.named(names)) == len(used):
            own = _Columns(found[:-1], found[-1])
        elif table.header:
            own = _find_columns(table, notes, text_column, label_choice)
        elif table.width > max(used):
            own = columns
        else:
            raise InputError(f"{path} has fewer columns than {first_path}. Give both the same columns.")
        splits[split] = _examples(table, own, notes)

    spelling = common_spellings(Counter(label for rows in splits.values() for _, label in rows), notes)
    named = class_names(first_path.parent, set(spelling.values()))
    final = {label: named.get(common, common) for label, common in spelling.items()}
    return {split: [Labelled(text, final[label]) for text, label in rows] for split, rows in splits.items()}


def _find_columns(
    table: Table, notes: list[str], text_choice: str | None, label_choice: str | None
) -> _Columns:
    label = label_column(table, label_choice, text_choice)
    if table.header is None:
        take_unfamiliar_header(table, label, notes)
    texts = text_columns(table, text_choice, label)
    notes.append(
        f"{table.path.name}: text from {table.describe(texts)}, label from {table.describe([label])}."
    )
    return _Columns(texts, label)


def _examples(table: Table, columns: _Columns, notes: list[str]) -> list[tuple[str, str]]:
    # The Class CSV of Zhang et al. (2015) writes a line break as a backslash and an n.
    escaped = table.header is None and columns.label == 0
    examples, empty = [], []
    for line, cells in table.rows:
        text = " ".join([cells[index] for index in columns.texts])
        text = squeeze(text.replace("\\n", " ") if escaped else text)
        if not text:
            empty.append(line)
        elif label := cells[columns.label]:
            examples.append((text, label))
        else:
            raise InputError(
                f"{table.path}, line {line}: no label in {table.describe([columns.label])}. "
                "Give the row one label, as a word or a number, or remove the row."
            )
    if not examples:
        raise InputError(
            f"{table.path} has no text in {table.describe(columns.texts)}. Choose another with --text-column."
        )
    if empty:
        notes.append(f"{table.path.name}: left out the rows without text, at line {some(empty)}.")
    return examples
