"""Which columns of a table hold the text and which the label: by option, by name, or by content."""

import re
from collections import Counter

from tidnorm._core.errors import InputError
from tidnorm.formats.labels import label_key
from tidnorm.formats.tables import (
    BODY_NAMES,
    LABEL_NAMES,
    LEAD_NAMES,
    MAX_TITLE_ROWS,
    PLAIN_LABEL_NAMES,
    Table,
    name_key,
    skipped_title,
)

# A number, a date or an identifier such as "r-0042".
_CODE = re.compile(r"(?=.*\d)[!-~]{1,64}|[\d\s:/.TZ+-]*")


def _is_code(values: list[str]) -> bool:
    sample = values[1:201] or values  # The first may be a header.
    return all(_CODE.fullmatch(value) for value in sample)


def _wordiest(table: Table, among: list[int]) -> int:
    """The column with the most text, repeats not counted."""

    def size(index: int) -> tuple[bool, int]:
        values = table.column(index)
        return not _is_code(values), sum(map(len, set(values)))

    return max(among, key=size)


def _repeats(values: list[str]) -> bool:
    return 1 < len(set(values)) <= len(values) / 2


def named_text_columns(table: Table, choice: str | None) -> list[int]:
    if choice is None:
        return table.named(LEAD_NAMES) + table.named(BODY_NAMES)[:1]
    names = [choice] if table.named([choice]) else choice.split(",")
    return [table.chosen(name, "--text-column") for name in names]


def text_columns(table: Table, choice: str | None, label: int | None) -> list[int]:
    """The columns to join into the text. Without a header, all that hold words."""
    if named := [index for index in named_text_columns(table, choice) if index != label]:
        return named
    others = [index for index in range(table.width) if index != label]
    if not others or choice is not None:
        raise InputError(f"{table.path} needs one column for the text and another for the label.")
    wordiest = _wordiest(table, others)
    if all(re.fullmatch(r"[\d.]*", value) for value in table.column(wordiest)):
        raise InputError(
            f"{table.path} has no text, only numbers in {table.describe([wordiest])}. "
            "Add the text, or name its column with --text-column."
        )
    if table.header:
        return [wordiest]
    return [
        index
        for index in others
        if index == wordiest
        or (len(set(values := table.column(index))) > len(values) / 2 and not _is_code(values))
    ]


def label_column(table: Table, choice: str | None, text_choice: str | None) -> int:
    if choice is not None:
        return table.chosen(choice, "--label-column")
    candidates = table.named(PLAIN_LABEL_NAMES) or table.named(LABEL_NAMES)
    unread = [key for key in table.unread if name_key(key) in LABEL_NAMES or key.endswith("tags")]
    if unread and not candidates:
        raise InputError(
            f"{table.path}: {unread[0]!r} is a list, an object or empty. Give each text one label, as a word "
            "or a number, or name another key with --label-column. Tagged tokens are read from columns."
        )
    if not candidates:
        everything = list(range(table.width))
        texts = named_text_columns(table, text_choice) or [_wordiest(table, everything)]
        candidates = [index for index in everything if index not in texts and any(table.column(index)[1:])]
        if len(candidates) > 1:
            candidates = [index for index in candidates if _repeats(table.column(index)[1:])] or candidates
    if not candidates:
        raise InputError(
            f"{table.path} has no column of labels beside its text. Add one, name it with --label-column, "
            "or pass --task lm to model the text alone."
        )
    if len(candidates) > 1:
        raise InputError(
            f"{table.path}: the label could be in {table.describe(candidates)}. Choose with --label-column."
        )
    return candidates[0]


def take_unfamiliar_header(table: Table, label: int, notes: list[str]) -> None:
    """Find a header with unknown names: its cell in the label's column is like no other label."""
    keys = [label_key(value) for value in table.column(label)]
    counts = Counter(keys)
    single = [index for index, key in enumerate(keys) if counts[key] == 1]
    words = [index for index, key in enumerate(keys) if not key.lstrip("-").isdecimal()]
    for odd in (words, single):
        if (
            0 < len(odd) <= min(MAX_TITLE_ROWS, len(keys) // 3)
            and odd[-1] == len(odd) - 1
            and odd[-1] in single
        ):
            *title, header = table.rows[: len(odd)]
            if not header.cells[label] or any(len(cell) > 40 or cell.count(" ") > 3 for cell in header.cells):
                return  # An example with an odd label.
            if title:
                notes.append(skipped_title(table.path, title))
            table.header, table.rows = header.cells, table.rows[len(odd) :]
            return
