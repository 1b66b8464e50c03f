"""One table for the terminal, HTML, Markdown and CSV. In each of them, the user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tidnorm.report.text import MISSING, visible


class Cell(NamedTuple):
    text: str
    detail: str = ""  # Shown fainter, after the text.
    tone: str = ""  # "win", "tie" or "loss".
    color: str = ""  # Of the series that this cell names.

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    text_columns: int = 1  # These come first and align left; the rest are numbers.

    @property
    def cells(self) -> list[list[Cell]]:
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in self.rows]

    def plain(self) -> str:
        rows = [
            [visible(str(cell)).replace(MISSING, "-") for cell in row] for row in [self.header, *self.rows]
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [
            f"{'<' if index < self.text_columns else '>'}{width}" for index, width in enumerate(widths)
        ]
        return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)

    def markdown(self) -> str:
        rule = ["---" if index < self.text_columns else "--:" for index in range(len(self.header))]
        header, *body = ([markdown_text(str(cell)) for cell in row] for row in [self.header, *self.rows])
        return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *body])


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(visible(text).split()))


def csv_text(rows: Iterable[Sequence[str | float | None]]) -> str:
    """CSV in which an apostrophe keeps a spreadsheet from running text as a formula."""

    def inert(text: str) -> str:
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(
        [inert(visible(cell)) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return output.getvalue()
