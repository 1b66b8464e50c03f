"""What the readers return. An example for language modelling is a plain line of text."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np

TASKS = ("tag", "classify", "lm", "translate", "image")

# Examples by split: "train", "valid" or "test".
Splits = dict[str, list[Any]]


class Tagged(NamedTuple):
    words: list[str]
    tags: list[str]


class Labelled(NamedTuple):
    text: str
    label: str


class Pair(NamedTuple):
    source: str
    target: str


class Picture(NamedTuple):
    pixels: "np.ndarray"  # uint8, (size, size, 3)
    label: str


@dataclass(frozen=True)
class Dataset:
    name: str
    task: str
    train: list[Any] = field(repr=False)
    valid: list[Any] = field(repr=False)
    test: list[Any] = field(repr=False)
    """Empty where the data has training and validation files only."""
    labels: list[str] = field(default_factory=list)
    """Every label or tag of any split, sorted."""
    notes: list[str] = field(default_factory=list)
    """What was inferred, merged or left out, for the user to read."""
    languages: tuple[str, str] | None = None
    spans: bool = False
    """Whether the tags mark spans, in BIO, rather than single tokens."""
