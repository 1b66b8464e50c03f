"""Keep a folded model right on the paths that its example did not take.

Rescaled hidden states are right only for the maps that were rewritten to read them. Another flag or another
method may hand them to something else, or to the caller. So the first call of each kind is traced, and
refused unless every rescaled tensor goes where it went in the example. Later calls of that kind run freely.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from tidnorm.errors import TidnormError
from tidnorm.surgery.fold.constraints import join_repeated_calls
from tidnorm.surgery.fold.coverage import Coverage, describe_call
from tidnorm.surgery.fold.graph import Graph, Map, Region
from tidnorm.surgery.fold.modules import Absorbed, calls
from tidnorm.surgery.fold.trace import trace

# For each map or norm that touches a rescaled tensor: whose scale it reads, with which shift, and writes.
Wiring = dict[str, list[Any]]

_WAY_OUT = "Fold with an example that makes this call, or use the unfolded model."
# Hugging Face's switches for a cache and for the type of the output, which show no hidden state.
_HARMLESS_SWITCHES = ("use_cache", "return_dict")
_UNTOUCHED = [None, None, None]


def rescaled_regions(graph: Graph, model: nn.Module) -> dict[Region, str]:
    """The regions that do not hold true values, each with the norm that went into it."""
    regions = {}
    for call in graph.norms:
        if isinstance(norm := model.get_submodule(call.key), Absorbed):
            regions[(call.result if norm.onward else call.source).region.root] = call.key
    return regions


def wiring_of(graph: Graph, regions: dict[Region, str]) -> Wiring:
    wiring = {}
    for call in graph.calls():
        reads = regions.get(call.source.region.root) if call.source else None
        writes = regions.get(call.result.region.root) if call.result else None
        wiring[call.key] = [reads, call.source.shift if call.source and reads else None, writes]
    return wiring


def touched(wiring: Wiring) -> Wiring:
    return {key: wires for key, wires in wiring.items() if wires != _UNTOUCHED}


class Guard:
    """Stands before the methods through which a folded model may be called."""

    def __init__(self, model: nn.Module, wiring: Wiring, switches: list[str]) -> None:
        self.model = model
        self.wiring = wiring
        self.switches = switches  # Those that were on in the example.
        self.coverage = Coverage()

    def install(self, entries: Iterable[str]) -> None:
        for name in entries:
            module = self.model.get_submodule(name)
            for method in ["forward"] if name else _public_methods(module):
                bound = getattr(module, method)
                entry = _Entry(self, name, module, getattr(type(module), method), positional_names(bound))
                setattr(module, method, update_wrapper(partial(_call, entry), bound))

    def can_trace(self) -> bool:
        """Whether the rewritten weights are still plain parameters, under their own names."""
        plain = {name for name, weight in self.model.named_parameters() if type(weight) is nn.Parameter}
        return all(key.split(":")[1] in plain for key in self.wiring if ":" in key)

    def check(self, name: str, call: Callable[[], Any], inputs: Any) -> Any:
        graph, output = trace(self.model, call, inputs, name)
        join_repeated_calls(graph)
        regions = rescaled_regions(graph, self.model)
        for region, norm in regions.items():
            if region.pinned:
                raise TidnormError(
                    f"This call needs the true hidden state at {norm}, because {region.pinned}. "
                    f"The folded model holds a rescaled one there. {_WAY_OUT}"
                )
        wiring = wiring_of(graph, regions)
        for step in graph.calls():
            if wiring[step.key] != self.wiring.get(step.key, _UNTOUCHED):
                layer = step.weight.parameter if isinstance(step, Map) else step.key
                raise TidnormError(
                    f"This call connects {layer} differently than the example it was folded with. {_WAY_OUT}"
                )
        return output


@dataclass
class _Entry:
    guard: Guard
    name: str
    module: nn.Module
    method: Callable[..., Any]
    positional: list[str]


def positional_names(method: Callable[..., Any]) -> list[str]:
    declared = inspect.signature(method).parameters.values()
    return [item.name for item in declared if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments as keywords. Those that go to `*args` are numbered."""
    return {names[i] if i < len(names) else f"input_{i}": arg for i, arg in enumerate(args)} | kwargs


def switches_on(module: nn.Module, arguments: dict[str, Any]) -> list[str]:
    """The arguments that are True, with the one setting that Hugging Face models also take from a config."""
    switches = [name for name, value in arguments.items() if value is True]
    from_config = getattr(vars(module).get("config"), "output_hidden_states", False)
    if from_config and arguments.get("output_hidden_states") is None:
        switches.append("output_hidden_states")
    return switches


def _public_methods(model: nn.Module) -> list[str]:
    """Those defined in the model's own file. A framework's, such as `generate`, go through `forward`."""
    kind = type(model)
    own = {name for base in kind.__mro__ if base.__module__ == kind.__module__ for name in vars(base)}
    public = (name for name in sorted(own) if not name.startswith("_") and not hasattr(nn.Module, name))
    return ["forward", *(name for name in public if inspect.isfunction(inspect.getattr_static(kind, name)))]


def _call(entry: _Entry, /, *args: Any, **kwargs: Any) -> Any:
    if calls.checked:
        return entry.method(entry.module, *args, **kwargs)
    guard, name, module, method = entry.guard, entry.name, entry.module, entry.method
    calls.checked = True
    try:
        arguments = by_name(entry.positional, args, kwargs) if args else kwargs
        switches = switches_on(module, arguments)
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            call = describe_call(module, (name, method.__name__, *switches), arguments)
            if guard.coverage.includes(call):
                return method(module, *args, **kwargs)
            if guard.can_trace():
                output = guard.check(name, partial(method, module, *args, **kwargs), (args, kwargs))
                guard.coverage.add(call)
                return output
        # Under a compiler, or with quantised layers, only the switches can be checked.
        for switch in switches:
            # The example says nothing of the switches that a part takes from the whole.
            unknown = switch == "output_hidden_states" if name else switch not in _HARMLESS_SWITCHES
            if unknown and switch not in guard.switches:
                raise TidnormError(f"The model was not folded with {switch}=True. {_WAY_OUT}")
        return method(module, *args, **kwargs)
    finally:
        calls.checked = False
