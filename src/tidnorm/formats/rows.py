"""Delimited text and JSON Lines, to rows of cells that remember their line."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tidnorm._core.errors import InputError
from tidnorm.formats.text import MAX_LINE_CHARACTERS

SEPARATORS = "\t;,|"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *JSON_SUFFIXES)
SAMPLE_ROWS = 500


class Row(NamedTuple):
    line: int
    cells: list[str]


class Separator(NamedTuple):
    """How well a character splits a sample into columns. The best one is the greatest."""

    share: float  # Of the rows that have the usual number of cells.
    repetition: float  # Rows per distinct value in the column that is most like a label.
    character: str


def usual_width(rows: list[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0]


def find_separator(text: str) -> Separator | None:
    """The character that splits the first rows most evenly; None if none makes two columns."""
    head = text[:MAX_LINE_CHARACTERS]
    found = []
    for character in SEPARATORS:
        quoting = [csv.QUOTE_MINIMAL, csv.QUOTE_NONE] if character == "\t" else [csv.QUOTE_MINIMAL]
        for mode in quoting if character in head else ():
            rows = [row for row in islice(_reader(head, character, quoting=mode), SAMPLE_ROWS) if any(row)]
            if not (split := [row for row in rows if len(row) > 1]):
                continue
            width = usual_width(split)
            even = [row for row in split if len(row) == width]
            distinct = [len(set(column)) for column in zip(*even, strict=True)]
            repetition = len(even) / min((count for count in distinct if count > 1), default=len(even))
            found.append(Separator(len(even) / len(rows), repetition, character))
    return max(found, key=lambda separator: separator[:2], default=None)


def _reader(text: str, separator: str, **options: Any) -> Any:
    # The csv module has one limit for the whole process. Raising it harms no other user.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8")  # A quarter of StringIO's memory.
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **options)


def _parse(text: str, path: Path, separator: str, quoting: int) -> Iterator[Row]:
    reader = _reader(text, separator, quoting=quoting, strict=True)
    line = 1
    try:
        for cells in reader:
            yield Row(line, [cell.strip() for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quote is not closed at the end of its field, or the field is over "
            f'{MAX_LINE_CHARACTERS:,} characters ({error}). Inside quotes, write a quote as "".'
        ) from error


def delimited_rows(text: str, path: Path, separator: str) -> list[Row]:
    """Every row, empty ones included."""
    if separator != "\t" or '"' not in text:
        return list(_parse(text, path, separator, csv.QUOTE_MINIMAL))
    # Spreadsheets quote the fields of a tab-separated file. In most corpora a quote is just text.
    literal = list(_parse(text, path, separator, csv.QUOTE_NONE))
    try:
        quoted = list(_parse(text, path, separator, csv.QUOTE_MINIMAL))
    except InputError:
        return literal
    even = len({len(row.cells) for row in literal if any(row.cells)}) == 1
    return literal if even and len(quoted) < len(literal) else quoted


def _objects(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of JSON Lines or of one JSON array, each with its line."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    between = re.compile(r"[\s,\[\]]*")
    line, start, end = 1, 0, 0
    while (following := between.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", start, following)
        start = following
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            raise InputError(f"{path}, line {line}: not valid JSON ({cause}). Fix the line.") from error
        if not isinstance(value, dict):
            raise InputError(
                f'{path}, line {line}: expected an object, like {{"text": "...", "label": "..."}}.'
            )
        yield line, value


def json_rows(text: str, path: Path) -> tuple[list[Row], list[str]]:
    """A header of the keys that hold plain values and a row for each object, then the other keys."""
    records = [
        (
            line,
            {
                _json_cell(key, path, line).casefold(): _json_cell(value, path, line)
                for key, value in item.items()
            },
        )
        for line, item in _objects(text, path)
    ]
    counts = Counter(key for _, record in records for key, value in record.items() if value)
    keys = sorted(key for key, _ in counts.most_common(100))
    if not keys:
        raise InputError(
            f"{path} holds no object with a text or a number in it. Lists and nested objects are not read."
        )
    rows = [Row(0, keys), *(Row(line, [record.get(key, "") for key in keys]) for line, record in records)]
    return rows, [key for key in records[0][1] if key not in counts]


def _json_cell(value: object, path: Path, line: int) -> str:
    if not isinstance(value, str):
        return json.dumps(value) if isinstance(value, bool) else ""
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise InputError(f"{path}, line {line}: a \\u escape is half of a character. Complete or remove it.")
    return unicodedata.normalize("NFC", value).strip()
