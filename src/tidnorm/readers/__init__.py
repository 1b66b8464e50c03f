"""Files as people save them, to plain Python data. Nothing here imports torch."""

from tidnorm.readers.dataset import read_dataset
from tidnorm.readers.examples import TASKS, Dataset, Labelled, Pair, Picture, Tagged
from tidnorm.readers.images import read_pictures
from tidnorm.readers.splits import split_examples
from tidnorm.readers.text import read_lines

__all__ = [
    "TASKS",
    "Dataset",
    "Labelled",
    "Pair",
    "Picture",
    "Tagged",
    "read_dataset",
    "read_lines",
    "read_pictures",
    "split_examples",
]
