"""Tagged sentences, from columns with a token a line and a blank line between sentences."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from tidnorm._core.errors import InputError
from tidnorm.formats.examples import Splits, Tagged
from tidnorm.formats.rows import Row, delimited_rows, find_separator, usual_width
from tidnorm.formats.tables import MAX_TITLE_ROWS, Table, name_key, skipped_title
from tidnorm.formats.tags import SPAN_TAG, has_prefixes, unify_tags
from tidnorm.formats.text import read_text, some, suffix_of

MAX_SENTENCE_TOKENS = 10_000
TAGGING_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bioes", ".bmes")
_WORD_NAMES = {"word", "words", "token", "tokens", "form", "char", "character", "text"}
_TAG_NAMES = {"tag", "tags", "label", "labels", "ner", "nertag", "nertags", "pos", "upos", "entity"}
_COMMENT = re.compile(r"#\s*[\w. -]+\s*[=:]|# new(doc|par)")
_QUOTED = re.compile(r'"([^"]|"")+"')
_SAMPLE_LINES = 5_000


class _Format(NamedTuple):
    width: int
    word: int
    tag: int
    prefixed: bool


def _rows(text: str, path: Path) -> Iterator[Row]:
    """Split lines at white space or, where a spreadsheet saved them, at commas or semicolons."""
    separator = find_separator(text[:50_000])
    if separator and separator.share > 0.9 and separator.character in ",;" and "\t" not in text[:50_000]:
        yield from delimited_rows(text, path, separator.character)
        return
    lines = text.split("\n")
    sample = [cells for line in lines[:_SAMPLE_LINES] if (cells := line.split()) and cells[0] != "#"]
    width = usual_width(sample) if sample else 0
    for number, line in enumerate(lines, 1):
        cells = line.split()
        if cells and len(cells) != width:  # A token may be, or hold, a space of some kind.
            cells = [cell for cell in line.rstrip().split("\t" if "\t" in line else " ") if cell]
        if '"' in line and "\t" in line:  # Spreadsheets quote fields. A lone quote is a token.
            cells = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
        yield Row(number, cells)


def _is_header(cells: list[str]) -> bool:
    keys = {name_key(cell) for cell in cells}
    return bool(keys & _WORD_NAMES and keys & _TAG_NAMES)


def _is_markup(cells: list[str]) -> bool:
    return cells[0] == "-DOCSTART-" or (cells[0][:1] == "#" and bool(_COMMENT.match(" ".join(cells))))


def _find_format(
    rows: list[Row], path: Path, word_choice: str | None, tag_choice: str | None
) -> _Format | None:
    """Words vary the most. Tags are the span tags farthest from them, or else the last column."""
    filled = [row for row in rows if any(row.cells) and not _is_markup(row.cells)]
    if not (wide := [row.cells for row in filled if len(row.cells) > 1]):
        return None
    width = usual_width(wide)
    header = next(
        (cells for cells in wide[:MAX_TITLE_ROWS] if len(cells) == width and _is_header(cells)), None
    )
    table = Table(path, header, [row for row in filled if len(row.cells) == width])
    columns = [table.column(index) for index in range(width)]
    prefixed = [index for index in range(width) if has_prefixes(Counter(columns[index]))]
    if suffix_of(path) == ".conllu" and width == 10:
        word, tag = 1, 3
    else:
        variety = [len({cell for cell in column if not cell.isdecimal()}) for column in columns]
        word = max(range(width), key=lambda index: (index not in prefixed, variety[index]))
        used = [index for index in range(width) if index != word and any(columns[index])] or [width - 1]
        tag = max(prefixed or used, key=lambda index: (abs(index - word), index))
    word = word if word_choice is None else table.chosen(word_choice, "--text-column")
    tag = tag if tag_choice is None else table.chosen(tag_choice, "--label-column")
    return _Format(width, word, tag, tag in prefixed)


def looks_tagged(head: str, path: Path) -> bool:
    """Whether the start of a file has even columns of short tokens and a few tags."""
    try:
        rows = list(islice(_rows(head, path), _SAMPLE_LINES))
    except InputError:  # The start of a table may end inside quotes.
        return False
    if (form := _find_format(rows, path, None, None)) is None:
        return False
    filled = [row.cells for row in rows if any(row.cells) and not _is_markup(row.cells)]
    even = [cells for cells in filled if len(cells) == form.width]
    if sum(len(cells[form.word]) <= 15 and " " not in cells[form.word] for cells in even) < 0.7 * len(filled):
        return False
    breaks = sum(any(row.cells) and not any(after.cells) for row, after in pairwise(rows))
    tags = {cells[form.tag] for cells in even}
    if form.prefixed:
        return breaks > 1 or "O" in tags
    return len(tags) <= len(even) / 4 and max(3, len(even) / 200) <= breaks <= len(even) / 2


def read_tagged(
    files: dict[str, Path], notes: list[str], word_column: str | None, tag_column: str | None
) -> tuple[Splits, bool]:
    """The sentences of each split, and whether their tags mark spans."""
    splits: Splits = {}
    for split, path in files.items():
        rows = _rows(read_text(path), path)
        head = list(islice(rows, _SAMPLE_LINES))
        if (form := _find_format(head, path, word_column, tag_column)) is None:
            raise InputError(f"{path} has one column. Put a token and its tag on each line.")
        if form.width > 2 and not splits:
            notes.append(f"{path.name}: tokens from column {form.word + 1}, tags from column {form.tag + 1}.")
        start = _first_token(head, form)
        if title := [row for row in head[:start] if any(row.cells) and not _is_markup(row.cells)]:
            notes.append(skipped_title(path, title))
        sentences = list(_sentences(chain(head[start:], rows), form, path))
        if not sentences or (len(sentences) > 10 and all(len(words) == 1 for words, _ in sentences)):
            raise InputError(
                f"{path} has no sentence of two tokens or more. Put blank lines between sentences only."
            )
        splits[split] = sentences
    return splits, unify_tags(splits, notes)


def _fits(cells: list[str], form: _Format) -> bool:
    return len(cells) == form.width and (not form.prefixed or bool(SPAN_TAG.fullmatch(cells[form.tag])))


def _first_token(rows: list[Row], form: _Format) -> int:
    """Skip a header, and a title if a header or a blank line follows it."""
    start = 0
    for index, (_, cells) in enumerate(rows[:MAX_TITLE_ROWS]):
        if not any(cells) or _is_header(cells):
            start = index + 1
        elif _fits(cells, form):
            break
    return start


def _sentences(rows: Iterator[Row], form: _Format, path: Path) -> Iterator[Tagged]:
    words: list[str] = []
    tags: list[str] = []
    known: dict[str, str] = {}
    conllu = suffix_of(path) == ".conllu"
    for line, cells in rows:
        if not any(cells) or cells[0] == "-DOCSTART-":
            if words:
                yield Tagged(words, tags)
                words, tags = [], []
            continue
        if not words and cells[0][:1] == "#" and (_is_markup(cells) or not _fits(cells, form)):
            continue
        if conllu and not cells[0].isdecimal():  # A contraction, whose parts follow.
            continue
        if len(cells) != form.width or not (cells[form.word] and cells[form.tag]):
            raise InputError(
                f"{path}, line {line}: found {some(cells)} where other lines have {form.width} columns. "
                "Give every token its tag, and separate the columns by tabs if a token holds a space."
            )
        if (tag := known.get(cells[form.tag])) is None:
            if not _fits(cells, form):
                raise InputError(
                    f"{path}, line {line}: {some([cells[form.tag]])} is not a tag like the others. "
                    "Write O, or a prefix and a type, as in B-PER."
                )
            tag = known.setdefault(cells[form.tag], cells[form.tag])
        if len(words) == MAX_SENTENCE_TOKENS:
            raise InputError(
                f"{path}, line {line}: a sentence may hold {MAX_SENTENCE_TOKENS:,} tokens. "
                "Put a blank line after each sentence."
            )
        words.append(sys.intern(cells[form.word]))
        tags.append(tag)
    if words:
        yield Tagged(words, tags)
