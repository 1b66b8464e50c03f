"""Which calls are like one that has been checked, and so can be trusted to take the same path."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

# Larger numbers and longer texts or lists are data, not choices.
_LARGEST_CHOICE = 64


class Call(NamedTuple):
    kind: Hashable
    sizes: list[int]


def describe_call(module: nn.Module, entry: Hashable, arguments: Any) -> Call:
    """What may choose a path: flags on the module, which arguments are given, small constants, and sizes."""
    sizes: list[int] = []

    def kind_of(item: Any) -> Hashable:
        if isinstance(item, Tensor):
            sizes.extend(item.shape)
            return "tensor", item.ndim
        if isinstance(item, dict):
            return tuple([(name, kind_of(value)) for name, value in item.items()])
        if isinstance(item, tuple | list):
            return tuple([kind_of(value) for value in item[:_LARGEST_CHOICE]])
        magnitude = abs(item) if isinstance(item, int) else len(item) if isinstance(item, str) else math.inf
        return item if magnitude <= _LARGEST_CHOICE else type(item).__name__

    flags = [name for name, value in vars(module).items() if value is True]
    return Call((entry, kind_of(arguments), *flags), sizes)


class _Range(NamedTuple):
    """The sizes seen along one axis. Each field can change only a logarithmic number of times."""

    fewest_bits: int
    most_bits: int
    divisor: int  # Models pad a length that their window does not divide.


class Coverage:
    def __init__(self) -> None:
        self._ranges: dict[Hashable, list[_Range]] = {}

    def includes(self, call: Call) -> bool:
        ranges = self._ranges.get(call.kind)
        if ranges is None:
            return False
        for size, (fewest, most, divisor) in zip(call.sizes, ranges, strict=True):
            if not fewest <= size.bit_length() <= most or math.gcd(size, divisor) != divisor:
                return False
        return True

    def add(self, call: Call) -> None:
        ranges = self._ranges.get(call.kind) or [_Range(64, 0, 0)] * len(call.sizes)
        self._ranges[call.kind] = [
            _Range(min(fewest, size.bit_length()), max(most, size.bit_length()), math.gcd(size, divisor))
            for size, (fewest, most, divisor) in zip(call.sizes, ranges, strict=True)
        ]
