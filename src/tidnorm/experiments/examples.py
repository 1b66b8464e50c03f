"""Tokenised examples, stored flat so that a batch is a gather on any device, inside a CUDA graph too."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

IGNORED = -100

Batch = dict[str, Tensor]
Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Sequences:
    """Sequences laid end to end in columns of equal length. Entry 0 of each column is its padding."""

    mask_name: str
    starts: Tensor
    lengths: Tensor
    columns: dict[str, Tensor]

    @classmethod
    def of(cls, lengths: Sequence[int], mask_name: str = "mask", **columns: ArrayLike) -> "Sequences":
        sizes = torch.tensor(lengths, dtype=torch.long)
        padded = {}
        for name, column in columns.items():
            values = torch.from_numpy(np.asarray(column, dtype=np.int64))
            padding = values.new_full((1, *values.shape[1:]), IGNORED if name == "labels" else 0)
            padded[name] = torch.cat([padding, values])
        return cls(mask_name, 1 + sizes.cumsum(0) - sizes, sizes, padded)

    def take(self, rows: Tensor, length: int) -> Batch:
        positions = torch.arange(length, device=rows.device)
        mask = positions < self.lengths[rows].unsqueeze(1)
        entries = (self.starts[rows].unsqueeze(1) + positions) * mask
        return {name: column[entries] for name, column in self.columns.items()} | {self.mask_name: mask}

    def to(self, device: torch.device) -> "Sequences":
        return Sequences(
            self.mask_name, self.starts.to(device), self.lengths.to(device), _moved(self.columns, device)
        )


@dataclass(frozen=True)
class Examples:
    """`lengths` has a row for each example and a column for each of its sequences. It stays on the host."""

    lengths: Rows
    sequences: Sequence[Sequences] = ()
    columns: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, *sequences: Sequences, **columns: Tensor) -> "Examples":
        return cls(np.stack([part.lengths.numpy() for part in sequences], axis=1), sequences, columns)

    def __len__(self) -> int:
        return len(self.lengths)

    def longest(self, rows: Rows) -> list[int]:
        return self.lengths[rows].max(axis=0).tolist()

    def take(self, rows: Tensor, lengths: Sequence[int]) -> Batch:
        """The model's keyword arguments for these rows, padded to `lengths`, and their `labels`."""
        batch = {name: column[rows] for name, column in self.columns.items()}
        for part, length in zip(self.sequences, lengths, strict=False):
            batch |= part.take(rows, length)
        return batch

    def to(self, device: torch.device) -> "Examples":
        return Examples(
            self.lengths, [part.to(device) for part in self.sequences], _moved(self.columns, device)
        )

    def digest(self) -> str:
        """Tells whether saved work was made from the same examples."""
        digest = sha256(self.lengths.tobytes())
        for columns in (self.columns, *(part.columns for part in self.sequences)):
            for column in columns.values():
                digest.update(column.numpy().data)
        return digest.hexdigest()


def windows(length: int, size: int) -> list[int]:
    """The lengths of the pieces, of at most `size`, that a sequence is cut into."""
    return [min(size, length - start) for start in range(0, length, size)]


def model_inputs(batch: Batch) -> Batch:
    return {name: tensor for name, tensor in batch.items() if name != "labels"}


def masks_of(
    mask: Tensor | None = None, target_mask: Tensor | None = None, **_: Any
) -> dict[str, Tensor | None]:
    """The mask function of every model here."""
    return {"decoder.*": mask if target_mask is None else target_mask, "encoder.*": mask}


def _moved(columns: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: column.to(device) for name, column in columns.items()}
