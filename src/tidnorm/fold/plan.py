"""Choose each region's scale and shift, and with them the fate of each norm."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tidnorm.fold.graph import Affine, Graph, Map, NormCall, Region, Value


@dataclass
class Fate:
    kind: Literal["back", "onward", "stays"]
    affine: Affine  # From what is stored before the norm to the norm's true output.
    reason: str = ""


class Plan:
    """Each norm goes back into the one map that feeds it, onward into those that follow, or stays."""

    def __init__(
        self, graph: Graph, norms: dict[str, Affine], max_scale: float | None, dtype: torch.dtype
    ) -> None:
        self._norms = norms
        self._max_scale = math.inf if max_scale is None else max_scale
        self._max_in_dtype = torch.finfo(dtype).max ** 0.5
        self._calls = {call.key: call for call in graph.norms}
        self._owners = graph.owners()
        self._readers: dict[Region, list[Map | NormCall]] = defaultdict(list)
        self._writers: dict[Region, list[Map]] = defaultdict(list)
        for call in graph.calls():
            if call.source is not None:
                self._readers[call.source.region.root].append(call)
            if call.result is not None and isinstance(call, Map):
                self._writers[call.result.region.root].append(call)
        self.fates: dict[str, Fate] = {}
        for name in (*self._calls, *norms):
            self._fate(name)

    def stored_as(self, value: Value | None) -> Affine | None:
        """The map from what the folded model holds for `value` to the true tensor. None if they are equal."""
        if value is None or value.region.pinned or value.region.root not in self._owners:
            return None
        fate = self._fate(self._owners[value.region.root][0])
        scale, shift = fate.affine
        if value.outer is not None:
            shift = value.outer.scale * shift + (1 - scale) * value.outer.shift
        return Affine(scale, value.shift * shift) if fate.kind == "onward" else None

    def stored_bounds(self, name: str, bounds: Tensor) -> Tensor:
        """Bounds on the norm's true input, for the tensor that the folded model holds in its place."""
        fate = self._fate(name)
        if fate.kind == "back":
            bounds = fate.affine.scale * bounds + fate.affine.shift
        elif name in self._calls and (incoming := self.stored_as(self._calls[name].source)):
            bounds = (bounds - incoming.shift) / incoming.scale
        unbounded = bounds.new_tensor([[-math.inf], [math.inf]])  # Where the scale is zero.
        return torch.where(bounds.isnan().any(0), unbounded, bounds.sort(0).values)

    def taken_back(self, call: Map) -> Affine | None:
        """The norm that follows this map and goes into it."""
        readers = self._readers[call.result.region.root] if call.result else []
        fate = self.fates.get(readers[0].key) if readers else None
        return fate.affine if fate and fate.kind == "back" else None

    def _fate(self, name: str) -> Fate:
        if name not in self.fates:
            self.fates[name] = self._decide(name)
        return self.fates[name]

    def _decide(self, name: str) -> Fate:
        if name not in self._calls:
            return Fate("stays", self._norms[name], "it did not run on the example")
        call = self._calls[name]
        incoming = self.stored_as(call.source)
        affine = self._norms[name].after(incoming)
        if self._can_go_back(call, affine):
            return Fate("back", affine)
        reason = self._obstacle(call.result.region.root, affine, inherited=incoming is not None)
        return Fate("stays", affine, reason) if reason else Fate("onward", affine)

    def _can_go_back(self, call: NormCall, affine: Affine) -> bool:
        region = call.source.region.root
        if region.pinned or region in self._owners:
            return False
        writers = self._writers[region]
        return (
            all(read.key == call.key and read.source and read.source.writer for read in self._readers[region])
            and len({writer.key for writer in writers}) == 1
            and _takes_shift(writers[0], affine)
        )

    def _obstacle(self, region: Region, affine: Affine, inherited: bool) -> str | None:
        if region.pinned:
            return region.pinned
        for reader in self._readers[region]:
            shifted = reader.source is not None and reader.source.shift != 0
            if isinstance(reader, Map) and shifted and not _takes_shift(reader, affine):
                return f"{reader.weight.parameter} has no bias, and no place for one"
        largest = float(affine.scale.abs().max())
        if self._writers[region]:  # Their weights are divided by the scale.
            largest = max(largest, float(affine.scale.abs().reciprocal().max()))
        if largest > self._max_in_dtype:
            return "its scale is zero, or out of the range of the model's dtype"
        if (inherited or self._writers[region]) and largest > self._max_scale:
            return f"the stream would be rescaled {largest:.3g}-fold, past max_scale={self._max_scale:g}"
        return None


def _takes_shift(call: Map, affine: Affine) -> bool:
    outer = call.source and call.source.outer
    unshifted = not affine.shift.any() and not (outer and outer.shift.any())
    return call.bias is not None or call.free_bias is not None or unshifted
