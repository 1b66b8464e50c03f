"""Which examples and which learning rate each step gets. All of it follows from the settings and the seed."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tidnorm.experiments.examples import Batch, Examples, Rows
from tidnorm.experiments.settings import Settings

_TOKENS_SAMPLED = 6000
_FEWEST_SAMPLED = 128


def bucket(length: int) -> int:
    """The next of 8, 16, 24, 32, 48, 64, 96, 128, ...: few enough shapes to keep a CUDA graph for each."""
    grain = max(8, 1 << max(0, (length - 1).bit_length() - 2))
    return grain * math.ceil(length / grain)


def one_pass(
    examples: Examples, settings: Settings, random: np.random.Generator, *, full: bool = False
) -> list[Rows]:
    """Batches that cover the examples once, in random order.

    With `full`, the last batch repeats some examples instead of being short, because a few leftover tokens
    would give a batch norm wild statistics.
    """
    order = random.permutation(len(examples))
    lengths = examples.lengths.max(axis=1)
    is_sorted = settings.order == "sorted"
    if is_sorted:
        order = order[np.argsort(-lengths[order], kind="stable")]
    typical = math.ceil(lengths.mean())
    batches, start = [], 0
    while start < len(order):
        size = settings.batch_size
        if settings.batch_tokens is not None:
            length = bucket(int(lengths[order[start]]) if is_sorted else typical)
            size = max(1, min(size, settings.batch_tokens // length))
        first = max(0, min(start, len(order) - size)) if full else start
        batches.append(order[first : start + size])
        start += size
    return [batches[index] for index in random.permutation(len(batches))]


def training_rows(examples: Examples, settings: Settings) -> Iterator[Rows]:
    """The rows of each training batch, epoch after epoch."""
    random = np.random.default_rng(settings.seed)
    while True:
        yield from one_pass(examples, settings, random, full=True)


def as_in_training(examples: Examples, settings: Settings) -> list[Rows]:
    """Every example once, in batches like the training ones and the same for every seed."""
    return one_pass(examples, settings, np.random.default_rng(0))


def in_bulk(examples: Examples, settings: Settings, device: torch.device) -> list[Rows]:
    """Every example once, in the batches that are fastest in eval mode."""
    tokens = 65_536 if device.type == "cuda" else 4096
    return as_in_training(examples, replace(settings, order="sorted", batch_size=tokens, batch_tokens=tokens))


def sample_in_bulk(examples: Examples, settings: Settings, device: torch.device) -> list[Rows]:
    """A fixed sample, small enough to be scored at every point of a learning curve."""
    size = max(_FEWEST_SAMPLED, int(_TOKENS_SAMPLED / examples.lengths.max(axis=1).mean()))
    sample = np.random.default_rng(0).permutation(len(examples))[:size]
    return [sample[rows] for rows in in_bulk(Examples(examples.lengths[sample]), settings, device)]


def batches_of(examples: Examples, groups: list[Rows], device: torch.device) -> Iterator[Batch]:
    """The batch for each group of rows, from examples that are on `device`."""
    all_rows = torch.from_numpy(np.concatenate(groups)).to(device)
    for group, rows in zip(groups, all_rows.split([len(group) for group in groups]), strict=True):
        yield examples.take(rows, examples.longest(group))


def first_batches(examples: Examples, settings: Settings, count: int, device: torch.device) -> list[Batch]:
    """The batches that training starts with."""
    return list(batches_of(examples, list(islice(training_rows(examples, settings), count)), device))


def in_steps(settings: Settings, examples: Examples) -> Settings:
    """The same settings with the length of the run given in steps."""
    if settings.epochs is None:
        return settings
    steps = math.ceil(settings.epochs * len(as_in_training(examples, settings)))
    return replace(settings, steps=steps, epochs=None)


def learning_rates(settings: Settings, steps: int) -> Tensor:
    step = torch.arange(1, steps + 1, dtype=torch.float64)
    warmup = max(1, round(settings.warmup * steps))
    decayed = {
        "linear": (steps + 1 - step) / (steps + 1 - warmup),
        "inverse_sqrt": (warmup / step).sqrt(),
        "constant": torch.ones_like(step),
    }[settings.decay]
    return (settings.learning_rate * torch.minimum(step / warmup, decayed)).float()
