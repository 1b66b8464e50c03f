"""Rows to a table: its header if it has one, and its examples, without the title or empty rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tidnorm._core.errors import InputError
from tidnorm.formats.rows import (
    JSON_SUFFIXES,
    SAMPLE_ROWS,
    Row,
    delimited_rows,
    find_separator,
    json_rows,
    usual_width,
)
from tidnorm.formats.text import read_text, some, suffix_of

MAX_TITLE_ROWS = 20

# Column names, as `name_key` spells them.
PLAIN_LABEL_NAMES = ("label", "labels", "class", "classindex", "goldlabel")
LABEL_NAMES = (
    *PLAIN_LABEL_NAMES,
    *(
        "category",
        "sentiment",
        "target",
        "y",
        "intent",
        "topic",
        "polarity",
        "emotion",
        "rating",
        "stars",
        "tag",
    ),
)
LEAD_NAMES = ("title", "headline", "question", "question1", "sentence1", "premise")
BODY_NAMES = (
    *("text", "sentence", "sentence2", "question2", "hypothesis", "content", "review", "reviewtext", "body"),
    *("message", "tweet", "utterance", "document", "description", "abstract", "comment"),
)


def name_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass
class Table:
    path: Path
    header: list[str] | None
    rows: list[Row]
    unread: Sequence[str] = ()  # JSON keys that never hold a plain value.

    @property
    def width(self) -> int:
        return len(self.rows[0].cells)

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]

    def describe(self, indices: Sequence[int]) -> str:
        """Name columns for a message."""
        names = [(self.header and self.header[index]) or index + 1 for index in indices]
        return f"column{'s' * (len(names) > 1)} {some(names, 10)}"

    def named(self, names: Sequence[str]) -> list[int]:
        """The columns that have these names, in the order of the names."""
        keys = [name_key(name) for name in self.header or ()]
        return [index for name in names for index, key in enumerate(keys) if key == name_key(name)]

    def chosen(self, choice: str, option: str) -> int:
        """The column that the user chose, by its name or its number from 1."""
        if found := self.named([choice]):
            return found[0]
        if choice.strip().isdecimal() and 1 <= int(choice) <= self.width:
            return int(choice) - 1
        raise InputError(
            f"{option} is {choice!r}, but {self.path} has only {self.describe(range(self.width))}. "
            "Choose from those."
        )


def read_table(path: Path, notes: list[str], names: Sequence[str] = ()) -> Table:
    """Read CSV, TSV or JSON Lines. `names` are column names to expect, besides the usual ones."""
    text = read_text(path)
    if suffix_of(path) in JSON_SUFFIXES:
        (header, *rows), unread = json_rows(text, path)
        return Table(path, header.cells, rows, unread)
    if (separator := find_separator(text)) is None:
        raise InputError(f"{path} has one column. Separate its columns by commas, semicolons or tabs.")
    rows = [row for row in delimited_rows(text, path, separator.character) if any(row.cells)]
    found = _find_header(rows, names)
    start = found if found is not None else _first_full_row(rows)
    if start:
        notes.append(skipped_title(path, rows[:start]))
    header_cells = None if found is None else rows[start].cells
    body = [row for row in rows[start:] if row.cells != header_cells]  # Joined files repeat their header.
    if not body:
        raise InputError(f"{path} has no examples, only a header or empty rows. Add some.")
    width = len(header_cells) if header_cells else usual_width([row.cells for row in body[:SAMPLE_ROWS]])
    _even_out(body, width, path, separator.character, header_cells)
    return Table(path, header_cells, body)


def skipped_title(path: Path, rows: Sequence[Row]) -> str:
    texts = some(" ".join(row.cells).strip() for row in rows)
    return f"{path.name}: skipped {texts} as a title, up to line {rows[-1].line}."


def _find_header(rows: list[Row], names: Sequence[str]) -> int | None:
    expected = {name_key(name) for name in names if not name.isdecimal()} - {""}
    possible = []
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        keys = {name_key(cell) for cell in row.cells if cell}
        has_label, has_text = not keys.isdisjoint(LABEL_NAMES), not keys.isdisjoint(LEAD_NAMES + BODY_NAMES)
        if len(keys) > 1 and ((has_label and has_text) or (expected and expected <= keys)):
            return index
        if len(keys) > 1 and (has_label or has_text):
            possible.append(index)
    # One familiar word may be an example's text or label. But then its label is found again below.
    return next((index for index in reversed(possible) if not _recurs(rows[index], rows)), None)


def _recurs(row: Row, rows: list[Row]) -> bool:
    return any(
        ours and ours == theirs
        for other in rows
        if other.cells != row.cells
        for ours, theirs in zip(row.cells, other.cells, strict=False)
    )


def _first_full_row(rows: list[Row]) -> int:
    full = (index for index, row in enumerate(rows[:MAX_TITLE_ROWS]) if sum(map(bool, row.cells)) > 1)
    return next(full, 0)


def _even_out(rows: list[Row], width: int, path: Path, separator: str, header: list[str] | None) -> None:
    """Give every row `width` cells. Only empty cells at its end may come or go."""
    needed = max(index for index, name in enumerate(header) if name) + 1 if header else width
    for line, cells in rows:
        if len(cells) < needed or any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} field{'s' * (len(cells) > 1)} where "
                f"{'the header has' if header else 'most rows have'} {width}. "
                f"Fill in what is missing, or put quotes around a text that holds {separator!r}."
            )
        if len(cells) != width:
            cells[:] = (cells + [""] * width)[:width]
