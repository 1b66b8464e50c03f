"""Files as people save them, to plain Python data. Nothing here imports torch."""

from tidnorm.formats.examples import TASKS, Dataset, Labelled, Pair, Picture, Tagged
from tidnorm.formats.images import read_pictures
from tidnorm.formats.splits import split_examples
from tidnorm.formats.text import read_lines

__all__ = [
    "TASKS",
    "Dataset",
    "Labelled",
    "Pair",
    "Picture",
    "Tagged",
    "read_lines",
    "read_pictures",
    "split_examples",
]
