"""Running text: lines for a language model, and pairs of lines for translation."""

import re
from pathlib import Path

from tidnorm._core.errors import InputError
from tidnorm.formats.columns import text_columns
from tidnorm.formats.examples import Pair
from tidnorm.formats.layout import into_english
from tidnorm.formats.rows import TABLE_SUFFIXES
from tidnorm.formats.tables import read_table
from tidnorm.formats.text import read_text, some, squeeze, suffix_of

_MOSES_ESCAPES = {
    **{"&amp;": "&", "&lt;": "<", "&gt;": ">", "&apos;": "'", "&quot;": '"'},
    **{"&#124;": "|", "&#91;": "[", "&#93;": "]"},
}
_MOSES_ESCAPE = re.compile("|".join(_MOSES_ESCAPES))
_LANGUAGE_NAME = re.compile(r"[a-z]{2}([-_][a-z]{2})?|src|tgt|trg|source|target", re.IGNORECASE)


def read_prose(path: Path, notes: list[str], text_column: str | None) -> list[str]:
    """The lines that are not blank, or the texts of a table."""
    if suffix_of(path) in TABLE_SUFFIXES:
        table = read_table(path, notes, text_column.split(",") if text_column else ())
        columns = text_columns(table, text_column, None)
        notes.append(f"{path.name}: text from {table.describe(columns)}.")
        lines = [" ".join(row.cells[index] for index in columns) for row in table.rows]
    else:
        lines = read_text(path).split("\n")
    return [text for line in lines if (text := squeeze(line))]


def read_parallel(source: Path, target: Path, notes: list[str]) -> list[Pair]:
    """Line n of one file is the translation of line n of the other."""
    sources, targets = (read_text(path).rstrip().split("\n") for path in (source, target))
    if len(sources) != len(targets):
        numbered = [
            [(n, line) for n, line in enumerate(side, 1) if line.strip()] for side in (sources, targets)
        ]
        blanks = ", not all of them filled" if any(len(n) != n[-1][0] for n in numbered) else ""
        raise InputError(
            f"{source} has {len(sources):,} lines but {target} has {len(targets):,}{blanks}. "
            "Line n of one must be the translation of line n of the other."
        )
    rows = list(zip(range(1, len(sources) + 1), sources, targets, strict=True))
    _refuse_shifted_lines(rows, source, target)
    return _pairs(rows, source, notes)


def _refuse_shifted_lines(rows: list[tuple[int, str, str]], source: Path, target: Path) -> None:
    """A stray blank line in each file keeps their lengths equal, and pairs the lines between them wrongly."""
    lone = [
        (line, bool(first.strip()))
        for line, first, second in rows
        if bool(first.strip()) != bool(second.strip())
    ]
    if lone and 2 * sum(side for _, side in lone) == len(lone):
        raise InputError(
            f"{source} and {target} have as many blank lines, but at different places (line "
            f"{some(line for line, _ in lone)}), so the lines between them may be paired wrongly. "
            "Remove the blank lines, with their partners if they stand for missing translations."
        )


def read_pair_table(
    path: Path, notes: list[str], source: str | None, target: str | None
) -> tuple[list[Pair], tuple[str, str]]:
    """Pairs from two columns of a table, and the names of those columns."""
    table = read_table(path, notes, [name for name in (source, target) if name])
    names = [cell.lower() for cell in table.header or table.rows[0].cells]
    languages = [name for name in names if _LANGUAGE_NAME.fullmatch(name) and name != "id"]
    if table.header is None and len(languages) > 1:
        table.header = table.rows.pop(0).cells
    filled = [index for index in range(table.width) if any(table.column(index))] if table.rows else []
    if len(filled) < 2:
        raise InputError(f"{path} needs text in two columns: a sentence and its translation on each row.")
    chosen = {
        option: table.chosen(name, option)
        for option, name in (("--source", source), ("--target", target))
        if name
    }
    columns = table.named(into_english(languages)) if len(languages) > 1 else filled
    free = [index for index in columns if index not in chosen.values()]
    if len({*chosen.values(), *(free if len(chosen) < 2 else ())}) != 2:
        raise InputError(f"{path} has {table.describe(filled)}. Choose two with --source and --target.")
    first, second = (
        chosen[option] if option in chosen else free.pop(0) for option in ("--source", "--target")
    )
    header = table.header or ["source" if index == first else "target" for index in range(table.width)]
    rows = [(line, cells[first], cells[second]) for line, cells in table.rows]
    return _pairs(rows, path, notes), (header[first], header[second])


def _pairs(rows: list[tuple[int, str, str]], path: Path, notes: list[str]) -> list[Pair]:
    pairs, halves = [], []
    for line, source, target in rows:
        pair = Pair(_plain(source), _plain(target))
        if all(pair):
            pairs.append(pair)
        elif any(pair):
            halves.append(line)
    if halves:
        notes.append(f"{path.name}: left out the pairs with one side empty, at line {some(halves)}.")
    return pairs


def _plain(text: str) -> str:
    return squeeze(_MOSES_ESCAPE.sub(lambda match: _MOSES_ESCAPES[match[0]], text) if "&" in text else text)
