"""Every scheme of span tags (IO, IOB1, BIO, BIOES, BILOU, BMES), to BIO."""

import re
from collections import Counter
from itertools import chain

from tidnorm.formats.examples import Splits
from tidnorm.formats.labels import common_spellings

SPAN_TAG = re.compile(r"O|([BIMELSUW])(?:[-_](.+))?", re.IGNORECASE)
_OPENS, _CLOSES = {"B", "S", "U", "W"}, {"E", "L", "S", "U", "W"}


def has_prefixes(counts: Counter[str]) -> bool:
    """Whether most tags other than O look like B-PER, or like the bare B, M, E and S of word segmentation."""
    inside = Counter({tag: count for tag, count in counts.items() if tag.upper() != "O"})
    matches = [(match, count) for tag, count in inside.items() if (match := SPAN_TAG.fullmatch(tag))]
    typed = sum(count for match, count in matches if match[2])
    bare = sum(count for _, count in matches) > 0.95 * inside.total() and "B" in inside and len(inside) > 1
    return bare or typed > inside.total() / 2


def _parts(tag: str, prefixed: bool) -> tuple[str, str]:
    """A tag's prefix and its type, which is empty outside a span."""
    if tag.upper() == "O":
        return "O", ""
    if prefixed and (match := SPAN_TAG.fullmatch(tag)):
        return match[1].upper(), match[2] or "SPAN"
    return "I", tag


def unify_tags(splits: Splits, notes: list[str]) -> bool:
    """Give each tag one spelling, and span tags the BIO scheme, in place. Return whether they mark spans."""
    sentences = [tags for _, tags in chain.from_iterable(splits.values())]
    counts = Counter(chain.from_iterable(sentences))
    prefixed = has_prefixes(counts)
    if not prefixed and counts.most_common(1)[0][0] != "O":
        spelling = common_spellings(counts, notes)
        for tags in sentences:
            tags[:] = [spelling[tag] for tag in tags]
        return False

    parts = {tag: _parts(tag, prefixed) for tag in counts}
    kinds: Counter[str] = Counter()
    for tag, (_, kind) in parts.items():
        kinds[kind] += counts[tag]
    spelling = common_spellings(kinds, notes)
    rules = {}
    for tag, (prefix, kind) in parts.items():
        kind = spelling[kind]
        begin, inside = (f"B-{kind}", f"I-{kind}") if kind else ("O", "O")
        rules[tag] = begin, inside, None if prefix in _OPENS else kind, "" if prefix in _CLOSES else kind
    for tags in sentences:
        open_kind = ""
        for index, tag in enumerate(tags):
            begin, inside, continues, leaves_open = rules[tag]
            tags[index] = inside if continues == open_kind else begin
            open_kind = leaves_open
    return True
