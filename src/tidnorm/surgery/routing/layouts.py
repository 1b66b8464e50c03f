"""Turns a mask, in whatever form a model takes it, into one flag per row of a norm's input."""

from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

IGNORED_LABEL = -100
NOWHERE = -1


class Layout(NamedTuple):
    """The axes of a tensor on which a mask's two axes lie.

    Equal ones share that axis, flattened in the order that `transposed` gives. One that lies `NOWHERE`
    has been pooled away.
    """

    first: int
    second: int
    transposed: bool = False


class Reading(NamedTuple):
    """Which values mark real tokens. An additive mask is "equal" to 0 there, as is one that marks padding."""

    real: Literal["equal", "unequal", "labelled"]
    value: int = 0


class Rule(NamedTuple):
    """Makes a mask over the first two axes of the argument `tokens` from the argument `source`."""

    kind: Literal["filler", "lengths", "up to last"]
    tokens: tuple[Any, ...]
    source: tuple[Any, ...]
    time: int = 1
    value: float = 0  # The filler, or the ignored label.

    def mask(self, tensors: Mapping[tuple[Any, ...], Tensor]) -> Tensor:
        tokens, source = tensors[self.tokens], tensors[self.source]
        if self.kind == "lengths":
            positions = torch.arange(tokens.shape[self.time], device=tokens.device)
            return (positions < source.to(tokens.device)[:, None]).movedim(1, self.time)
        real = source != self.value
        if self.kind == "up to last":
            return _up_to_last(real, self.time)
        return real if real.dim() == 2 else real.any(-1)


def _up_to_last(labelled: Tensor, time: int) -> Tensor:
    """A causal model's tokens matter up to its last label."""
    return labelled.flip(time).cumsum(time).flip(time) > 0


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


def read(mask: Tensor, reading: Reading) -> Tensor:
    """A 2-D mask that is True on real tokens."""
    table = per_token(mask)
    if reading.real == "labelled":
        return _up_to_last(table != IGNORED_LABEL, 1)
    if reading.real == "equal":
        return table == reading.value
    return table if table.dtype == torch.bool else table != reading.value


def fits(layout: Layout, mask: Sequence[int], rows: Sequence[int]) -> bool:
    first, second, _ = layout
    if first == second:
        return len(rows) > 0 and rows[0] == mask[0] * mask[1]
    if max(first, second) >= len(rows) or (
        NOWHERE in (first, second) and any(size != 1 for size in rows[1:])
    ):
        return False
    return (first == NOWHERE or rows[first] == mask[0]) and (second == NOWHERE or rows[second] == mask[1])


def layouts(mask: Sequence[int], rows: Sequence[int]) -> list[Layout]:
    """Every distinct way in which the mask's tokens can lie in `rows`, the most usual first."""
    pairs = sorted((pair for pair in permutations(range(len(rows)), 2) if 0 in pair), key=sum)
    found = [Layout(*pair) for pair in pairs if fits(Layout(*pair), mask, rows)]
    if not found:
        found = [layout for layout in (Layout(0, 0), Layout(0, 0, True)) if fits(layout, mask, rows)]
        return found[:1] if min(mask) <= 1 else found
    return found[:1] if max(mask) <= 1 else found


def pooled(mask: Sequence[int], rows: Sequence[int]) -> list[Layout]:
    """The same for rows that hold one vector per sequence."""
    options = (Layout(0, NOWHERE), Layout(NOWHERE, 0))
    return [layout for layout in options if fits(layout, mask, rows)]


def spread(real: Tensor, layout: Layout, rows: Sequence[int]) -> Tensor:
    """Lay a 2-D mask over `rows`."""
    first, second, transposed = layout
    if first == NOWHERE or second == NOWHERE:
        return real.any(0 if first == NOWHERE else 1).reshape(rows)
    if transposed or first > second:
        real = real.T
    shape = [rows[axis] if axis in (first, second) else 1 for axis in range(len(rows))]
    return real.reshape(shape).expand(rows)
