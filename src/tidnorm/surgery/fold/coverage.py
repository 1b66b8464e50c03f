"""Which calls are like one that has been checked, and so can be trusted to take the same path."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

# Larger numbers and longer texts or lists are data, not choices.
_LARGEST_CHOICE = 64


def _describe(items: Iterable[Any], kind: list[Hashable], sizes: list[int]) -> None:
    """What of the arguments may choose a path: which are given, small constants, and sizes."""
    for item in items:
        if isinstance(item, Tensor):
            sizes += item.shape
            kind.append(("tensor", len(sizes)))
        elif isinstance(item, int | str):
            large = (len(item) if isinstance(item, str) else abs(item)) > _LARGEST_CHOICE
            kind.append("data" if large else item)
        elif isinstance(item, dict):
            kind.append(tuple(item))
            _describe(item.values(), kind, sizes)
        elif isinstance(item, tuple | list):
            kind.append(("sequence", min(len(item), _LARGEST_CHOICE)))
            _describe(item[:_LARGEST_CHOICE], kind, sizes)
        else:
            kind.append(type(item).__name__)


Call = tuple[Hashable, list[int]]  # Its kind, and the sizes of its tensors.


def describe_call(module: nn.Module, entry: Hashable, arguments: dict[str, Any]) -> Call:
    kind = [entry, *arguments, *[name for name, value in vars(module).items() if value is True]]
    sizes: list[int] = []
    _describe(arguments.values(), kind, sizes)
    return tuple(kind), sizes


class _Range(NamedTuple):
    """The sizes seen along one axis. Each field can change only a logarithmic number of times."""

    fewest_bits: int
    most_bits: int
    divisor: int  # Models pad a length that their window does not divide.


class Coverage:
    def __init__(self) -> None:
        self._ranges: dict[Hashable, list[_Range]] = {}

    def includes(self, call: Call) -> bool:
        kind, sizes = call
        ranges = self._ranges.get(kind)
        if ranges is None:
            return False
        for size, (fewest, most, divisor) in zip(sizes, ranges, strict=True):
            if not fewest <= size.bit_length() <= most or (size % divisor if divisor else size):
                return False
        return True

    def add(self, call: Call) -> None:
        kind, sizes = call
        ranges = self._ranges.get(kind) or [_Range(64, 0, 0)] * len(sizes)
        self._ranges[kind] = [
            _Range(min(fewest, size.bit_length()), max(most, size.bit_length()), math.gcd(size, divisor))
            for size, (fewest, most, divisor) in zip(sizes, ranges, strict=True)
        ]
