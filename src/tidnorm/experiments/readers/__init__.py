"""Files as people save them, to plain Python data. Nothing here imports torch."""

from tidnorm.experiments.readers.dataset import read_dataset
from tidnorm.experiments.readers.examples import TASKS, Dataset, Labelled, Pair, Picture, Tagged
from tidnorm.experiments.readers.images import read_pictures
from tidnorm.experiments.readers.splits import split_examples
from tidnorm.experiments.readers.text import read_lines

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
