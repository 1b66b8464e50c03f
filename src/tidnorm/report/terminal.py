"""Text and tables in the terminal."""

import sys

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from tidnorm.report.table import Table
from tidnorm.report.text import visible

_STYLES = {"win": "green", "loss": "red"}
_ASCII = str.maketrans({"−": "-", "–": "-", "·": "|", "±": "+-", "▲": "^", "▼": "v"})


def _text(text: str, style: str = "") -> Text:
    """Never markup, and never a character that the terminal cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return Text(visible(text), style)


def print_text(text: str, style: str = "") -> None:
    console = Console()
    console.print(_text(text, style), soft_wrap=not console.is_terminal)


def print_table(table: Table) -> None:
    """Headers wrap. A table that is still too wide runs over the edge rather than lose a digit."""
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    rows = [
        [
            Text.assemble(
                _text(cell.text, _STYLES.get(cell.tone, "")), _text(f" {cell.detail}".rstrip(), "dim")
            )
            for cell in row
        ]
        for row in table.cells
    ]
    total = 0
    for index, name in enumerate(table.header):
        header = _text(name)
        width = max(text.cell_len for text in [*header.split(" "), *(row[index] for row in rows)])
        drawn.add_column(header, justify="left" if index < table.text_columns else "right", width=width)
        total += width + 2
    for row in rows:
        drawn.add_row(*row)
    Console(width=total + 2).print(drawn)
