"""Lays a 2-D mask over the rows of a norm's input."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

POOLED = -1


class Layout(NamedTuple):
    """The axes of the rows on which a mask's two axes lie. Equal ones are flattened into one."""

    batch: int
    time: int
    time_first: bool = False


AS_IT_IS = Layout(-2, -2)  # The mask has the rows' own shape.


def is_pairwise(mask: Tensor) -> bool:
    """Whether it has an entry for each query and key."""
    return mask.dim() > 2 and mask.shape[-1] != 1 and mask.shape[-2] != 1


def per_token(mask: Tensor) -> Tensor:
    """The 2-D table in a mask that was made to broadcast over heads and queries."""
    if is_pairwise(mask):
        mask = mask.diagonal(dim1=-2, dim2=-1)
        return mask if mask.dim() == 2 else mask[:, 0]
    if mask.dim() == 4 and mask.shape[1] != 1:
        mask = mask[:, 0]
    return mask[None] if mask.dim() == 1 else mask.flatten(1)


def layouts(mask: Sequence[int], rows: Sequence[int]) -> list[Layout]:
    """Every way in which the mask's tokens can lie in `rows`, the most usual first."""
    pairs = [pair for axis in range(1, len(rows)) for pair in ((0, axis), (axis, 0))]
    found = [Layout(b, t, t < b) for b, t in pairs if rows[b] == mask[0] and rows[t] == mask[1]]
    if not found and len(rows) > 0 and mask[1] != 1 and rows[0] == mask[0] * mask[1]:
        return [Layout(0, 0), Layout(0, 0, True)]
    return found


def pooled(mask: Sequence[int], rows: Sequence[int], either_axis: bool) -> list[Layout]:
    """The same for rows that hold one vector per sequence."""
    if not len(rows) or [size for size in rows[1:] if size != 1]:
        return []
    options = [Layout(0, POOLED), Layout(0, POOLED, True)][: 1 + either_axis]
    return [layout for layout in options if rows[0] == mask[int(layout.time_first)]]


def spread(real: Tensor, layout: Layout, rows: Sequence[int]) -> Tensor:
    if layout == AS_IT_IS:
        return real
    real = real.T if layout.time_first else real
    if layout.time == POOLED:
        return real.any(1).reshape(rows)
    shape = [rows[axis] if axis in (layout.batch, layout.time) else 1 for axis in range(len(rows))]
    return real.reshape(shape).expand(rows)


def thinned(real: Tensor, rows: Sequence[int]) -> Tensor | None:
    """The mask over tokens that a stride has thinned out along time, to within a token."""
    if len(rows) < 2 or rows[0] != len(real) or not 1 < rows[1] < real.shape[1]:
        return None
    kept = torch.arange(rows[1], device=real.device) * real.shape[1] // rows[1]
    return spread(real[:, kept], Layout(0, 1), rows)
