"""Names and numbers as the reader sees them."""

import re
from collections.abc import Sequence

MISSING = "–"
NORM_TITLES = {
    "ln": "LayerNorm",
    "rms": "RMSNorm",
    "dyt": "DyT",
    "bn": "BN",
    "rbn": "RBN",
    "balanced": "Balanced BN",
    "brn": "Batch Renorm",
    "powernorm": "PowerNorm",
    "mabn": "MABN",
}
PLACEMENT_TITLES = {"post": "Post-Norm", "pre": "Pre-Norm"}
TASK_TITLES = {
    "tag": "tagging",
    "classify": "classification",
    "lm": "language modelling",
    "translate": "translation",
    "image": "image classification",
}
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: str) -> str:
    """Spell out control characters, which a terminal would obey and XML forbids."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:.{2 if abs(value) < 10 else 1}f}" if abs(value) < 1e6 else f"{value:.1e}"


def percent(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{100 * fraction:.1f}%"


def count(n: int, noun: str, plural: str | None = None) -> str:
    return f"{n:,} {noun if n == 1 else plural or noun + 's'}"


def listing(items: Sequence[str]) -> str:
    """Join as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
