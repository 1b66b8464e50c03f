"""Pin the regions that a trace leaves free but the model as a whole does not."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations

import torch
from torch import nn

from tidnorm._core.models import library_of
from tidnorm._core.ties import tied_parameters
from tidnorm.fold.graph import Graph, Map, NormCall, Piece, Region
from tidnorm.fold.modules import StandIn


def constrain(graph: Graph, model: nn.Module) -> None:
    join_repeated_calls(graph)
    _pin_fixed_weights(graph, model)
    _pin_beside_idle_modules(graph, model)
    _pin_beside_branches(graph, model)
    _pin_loops(graph)


def join_repeated_calls(graph: Graph) -> None:
    """One set of weights absorbs one scale, however often it is called, and a region has one norm."""
    first: dict[str, Map | NormCall] = {}
    for call in graph.calls():
        other = first.setdefault(call.key, call)
        name = call.module if isinstance(call, Map) else call.key
        if call.source and other.source:
            call.source.region.join(other.source.region)
            if (call.source.shift, call.source.gains) != (other.source.shift, other.source.gains):
                call.source.region.pin(f"{name} is shared between places that need different weights")
        if call.result and other.result:
            call.result.region.join(other.result.region)
    for region, names in graph.owners().items():
        if len(names) > 1:
            region.pin(f"the outputs of {names[0]} and {names[1]} meet in one sum or one layer")


def _pin(calls: Iterable[Map], reason: str) -> None:
    for call in calls:
        for value in (call.source, call.result):
            if value is not None:
                value.region.pin(reason)


def _pin_fixed_weights(graph: Graph, model: nn.Module) -> None:
    """A weight can change only if nothing but one map depends on it."""
    users: dict[str, dict[tuple[str, Piece], list[Map]]] = defaultdict(lambda: defaultdict(list))
    biases: dict[str, Piece | None] = {}
    for call in graph.maps:
        if biases.setdefault(call.key, call.bias) != call.bias:
            _pin([call], f"{call.weight.parameter} is used with different biases")
        for piece in filter(None, (call.weight, call.bias)):
            users[piece.parameter][call.key, piece].append(call)
    ties = {group[0]: group for group in tied_parameters(model)}
    for name, uses in users.items():
        parameter = model.get_parameter(name)
        calls = [call for group in uses.values() for call in group]
        if parameter.ndim > 1 and name in ties:
            _pin(
                calls, f"{ties[name][-1]} is tied to {name} (untie=True folds it, into a copy of that matrix)"
            )
        elif name in graph.other_uses:
            _pin(calls, f"{name} is also read by {graph.other_uses[name]}")
        elif any(_overlap(one, other, parameter) for (_, one), (_, other) in combinations(uses, 2)):
            _pin(calls, f"{name} serves several layers")


def _overlap(one: Piece, other: Piece, parameter: torch.Tensor) -> bool:
    marks = torch.zeros_like(parameter, dtype=torch.bool)
    one.of(marks).fill_(True)
    return bool(other.of(marks).any())


def _pin_beside_idle_modules(graph: Graph, model: nn.Module) -> None:
    """A layer that the example did not reach (another head, an expert) gets only true values.

    Whatever calls it can hand it no tensor but those that its nearest running ancestor sees.
    """
    used = {piece.parameter for call in graph.maps for piece in (call.weight, call.bias) if piece}
    used_ids = {id(model.get_parameter(name)) for name in used | graph.other_uses.keys()}
    for name, module in model.named_modules():
        idle = any(id(parameter) not in used_ids for parameter in module.parameters(recurse=False))
        if name in graph.visible or not (idle or isinstance(module, StandIn)):
            continue
        if isinstance(module, nn.Embedding):  # It reads indices only.
            continue
        caller = name
        while caller and caller not in graph.visible:
            caller = caller.rpartition(".")[0]
        for value in graph.visible[caller]:
            value.region.pin(f"{name} may read it, but did not run on the example")


def _pin_beside_branches(graph: Graph, model: nn.Module) -> None:
    """The branch that the example did not take may do anything with what its module sees.

    A library's branches mostly choose the form of a mask, and are left to the guard.
    """
    for name in graph.branching:
        for value in graph.visible[name] if library_of(model.get_submodule(name)) is None else ():
            value.region.pin(f"{name or 'the model'} branches on the values in a tensor")


def _pin_loops(graph: Graph) -> None:
    """A region's scale comes from the one before its norm, so it cannot come from itself."""
    before = {call.result.region.root: call.source.region.root for call in graph.norms}
    settled: set[Region] = set()
    for region in before:
        path = set()
        while region in before and not region.pinned and region not in settled:
            if region in path:
                region.pin("it flows back into the same norm")
            path.add(region)
            region = before[region]
        settled |= path
