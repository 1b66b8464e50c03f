"""What a trace records: which tensors must share a scale, and which maps read and write them.

A folded model stores a tensor as `s` where the original had `A*s + k*B`. The per-channel `A` and `B` belong
to the tensor's region, the tensors joined by operations that commute with them. The number `k` is its own.
After a gain `g` and a bias `h` that the model keeps outside its norm, `B` becomes `g*B + (1 - A)*h`.
"""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

Item = TypeVar("Item")


class ByTensor(dict[int, Item]):
    """Keyed by the `id` of living tensors. torch's weak dictionary is too slow to ask this often."""

    def __init__(self) -> None:
        self._references: list[Any] = []

    def put(self, tensor: Tensor, item: Item) -> None:
        self[id(tensor)] = item
        self._references.append(weakref.ref(tensor, partial(self.pop, id(tensor))))

    def forget_views(self, tensor: Tensor) -> None:
        for other in [reference() for reference in self._references]:
            if other is not None and share_memory(other, tensor):
                self.pop(id(other), None)


def share_memory(one: Tensor, other: Tensor) -> bool:
    if any(tensor.is_nested or tensor.is_sparse for tensor in (one, other)):
        return True  # They may.
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


class Affine(NamedTuple):
    """The per-channel map `scale * x + shift`, in float64 on the CPU."""

    scale: Tensor
    shift: Tensor

    def after(self, first: "Affine | None") -> "Affine":
        if first is None:
            return self
        return Affine(self.scale * first.scale, self.scale * first.shift + self.shift)


class Region:
    """A set of tensors that share a scale. A pinned region has to hold true values."""

    def __init__(self, pin: str | None = None) -> None:
        self._parent = self
        self._pin = pin

    @property
    def root(self) -> "Region":
        region = self
        while region._parent is not region:
            region._parent = region._parent._parent
            region = region._parent
        return region

    @property
    def pinned(self) -> str | None:
        """Why the region cannot be rescaled, if it cannot."""
        return self.root._pin

    def pin(self, reason: str) -> None:
        self.root._pin = self.pinned or reason

    def join(self, other: "Region") -> None:
        if other.pinned:
            self.pin(other.pinned)
        other.root._parent = self.root


class Pooling(NamedTuple):
    """A weighted sum over tokens, under way: until the weights add up to 1, `k` differs from row to row."""

    weights: Tensor
    summed: bool
    fractional: bool


@dataclass(eq=False)
class Value:
    """One traced tensor."""

    region: Region
    axis: int  # Of the channels, counted from the end.
    shift: float = 0.0  # k
    outer: Affine | None = None  # g and h
    gains: str = ""  # The parameters that those came from.
    pooling: Pooling | None = None
    writer: "Map | None" = None  # Set while the tensor is that map's output, merely moved about.
    aliases: list["Value"] = field(default_factory=list)  # Would share its memory once the norms are gone.
    spoiled: str | None = None  # Why reading it would go wrong.
    reads: int = 0


class Piece(NamedTuple):
    """A view of a parameter. A weight is viewed as (out, in, ...)."""

    parameter: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, parameter: Tensor) -> Tensor:
        return parameter.as_strided(self.size, self.stride, parameter.storage_offset() + self.offset)


@dataclass(eq=False)
class Map:
    """One call of a linear map or a convolution."""

    module: str
    weight: Piece
    bias: Piece | None
    source: Value | None = None
    result: Value | None = None
    free_bias: str | None = None  # The empty attribute of `module` that could take a bias.

    @property
    def key(self) -> str:
        """Equal for the calls of one map, before and after folding."""
        weight = self.weight
        return f"{self.module}:{weight.parameter}:{weight.offset}:{weight.size[0]}x{weight.size[1]}"


@dataclass(eq=False)
class NormCall:
    key: str  # The norm's name.
    source: Value
    result: Value


@dataclass
class Graph:
    maps: list[Map] = field(default_factory=list)
    norms: list[NormCall] = field(default_factory=list)
    other_uses: dict[str, str] = field(default_factory=dict)  # Parameter -> what else reads it.
    branching: set[str] = field(default_factory=set)  # The modules whose code tests a tensor's value.
    # By module that ran: the tensors its own code can reach, and those it takes and returns.
    visible: dict[str, list[Value]] = field(default_factory=lambda: defaultdict(list))
    boundary: dict[str, list[Value]] = field(default_factory=lambda: defaultdict(list))

    def calls(self) -> list[Map | NormCall]:
        return [*self.maps, *self.norms]

    def owners(self) -> dict[Region, list[str]]:
        """The norms that write into each region."""
        owners: dict[Region, list[str]] = defaultdict(list)
        for call in self.norms:
            if call.key not in (names := owners[call.result.region.root]):
                names.append(call.key)
        return dict(owners)
