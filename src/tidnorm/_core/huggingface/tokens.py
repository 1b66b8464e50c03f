"""Batches of token ids, taken apart into sequences and packed again with little padding."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tidnorm._core.batches import Batch

# A sequence maps "input_ids", and "token_type_ids" if it has them, to vectors of one length.
Tokens = dict[str, Tensor]
Item = TypeVar("Item")

_ALIGNED = ("input_ids", "token_type_ids")
_DROPPED = ("attention_mask", "labels")


def unpack(batch: Batch) -> list[Tokens] | None:
    """The batch's sequences without their padding, or None if it holds more than right-padded ids."""
    if isinstance(batch, Tensor):
        batch = {"input_ids": batch}
    if not isinstance(batch, Mapping) or not {"input_ids"} <= set(batch) <= {*_ALIGNED, *_DROPPED}:
        return None
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    aligned = {key: batch[key] for key in _ALIGNED if key in batch}
    tensors = [*aligned.values(), *([] if mask is None else [mask])]
    if not all(
        isinstance(tensor, Tensor) and tensor.ndim == 2 and tensor.shape == ids.shape for tensor in tensors
    ):
        return None
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
    if (real[:, 1:] > real[:, :-1]).any():
        return None
    aligned = {key: tensor.cpu().long() for key, tensor in aligned.items()}
    return [
        {key: tensor[row, :length].clone() for key, tensor in aligned.items()}
        for row, length in enumerate(real.sum(1).tolist())
        if length
    ]


def pad(sequences: Sequence[Tokens], filler: int) -> dict[str, Tensor]:
    ids = [sequence["input_ids"] for sequence in sequences]
    batch = {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=filler),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
    }
    if any("token_type_ids" in sequence for sequence in sequences):
        types = [row.get("token_type_ids", torch.zeros_like(row["input_ids"])) for row in sequences]
        batch["token_type_ids"] = pad_sequence(types, batch_first=True)
    return batch


def group(sequences: Iterable[Tokens], tokens: int, rng: random.Random) -> list[list[Tokens]]:
    """Shuffled groups of sequences of like length, each of about `tokens` tokens once padded."""
    shuffled = list(sequences)
    rng.shuffle(shuffled)
    groups = list(runs(shuffled, lambda sequence: len(sequence["input_ids"]), tokens))
    rng.shuffle(groups)
    return groups


def runs(items: Iterable[Item], length: Callable[[Item], int], tokens: int) -> Iterator[list[Item]]:
    """Sort by length, and cut into runs of about `tokens` tokens once padded."""
    run: list[Item] = []
    for item in sorted(items, key=length):
        if run and (len(run) + 0.5) * length(item) > tokens:
            yield run
            run = []
        run.append(item)
    if run:
        yield run
