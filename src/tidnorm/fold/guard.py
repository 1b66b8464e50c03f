"""Keep a folded model right on the paths that its example did not take.

Rescaled hidden states are right only for the maps that were rewritten to read them. Another flag, size or
value may hand them to something else, or to the caller. So a call is traced, and refused unless every
rescaled tensor goes where it went in the example. Only a call that is sure to take the path of one that has
passed runs freely.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tidnorm._core.batches import by_name, positional_names
from tidnorm._core.errors import TidnormError
from tidnorm._core.huggingface.models import HARMLESS_SWITCHES, HIDDEN_STATES_SWITCH, setting
from tidnorm.fold.conditions import Conditions, Reads, hold, signature
from tidnorm.fold.constraints import join_repeated_calls
from tidnorm.fold.graph import Graph, Map, Region
from tidnorm.fold.inventory import Inventory, watching
from tidnorm.fold.modules import Absorbed, calls
from tidnorm.fold.trace import Folded, trace

# For each map or norm that touches a rescaled tensor: whose scale it reads, with which shift, and writes.
Wiring = dict[str, list[Any]]

_WAY_OUT = "Fold with an example that makes this call, or use the unfolded model."
_UNTOUCHED = [None, None, None]
_MOST_SIGNATURES, _MOST_PATHS = 16_384, 8


def rescaled_regions(graph: Graph, modules: dict[str, nn.Module]) -> dict[Region, str]:
    """The regions that do not hold true values, each with the norm that went into it."""
    regions = {}
    for call in graph.norms:
        if isinstance(norm := modules.get(call.key), Absorbed):
            regions[(call.result if norm.onward else call.source).region.root] = call.key
    return regions


def wiring_of(graph: Graph, regions: dict[Region, str]) -> Wiring:
    wiring = {}
    for call in graph.calls():
        reads = regions.get(call.source.region.root) if call.source else None
        writes = regions.get(call.result.region.root) if call.result else None
        source = [reads + call.source.gains, call.source.shift] if call.source and reads else [None, None]
        wiring[call.key] = [*source, writes]
    return {key: wires for key, wires in wiring.items() if wires != _UNTOUCHED}


def switches_on(module: nn.Module, arguments: dict[str, Any]) -> list[str]:
    """The arguments that are True, with the one setting that Hugging Face models also take from a config."""
    from_config = setting(module, HIDDEN_STATES_SWITCH) and arguments.get(HIDDEN_STATES_SWITCH) is None
    return [name for name, value in arguments.items() if value is True] + [HIDDEN_STATES_SWITCH] * bool(
        from_config
    )


class _Memory:
    """What is known of a folded model for as long as none of its parts or settings changes."""

    def __init__(self, model: nn.Module, wiring: Wiring) -> None:
        self.inventory = Inventory(model)
        self.passed: dict[int, list[Reads]] = {}  # By signature, what the calls that passed had read.
        self.writers = {key for key, (_, _, writes) in wiring.items() if writes}
        # Each weight that folding changed, with the module that uses it.
        self.rewritten = {key.split(":")[1]: key.split(":")[0] for key in wiring if ":" in key}
        self.quantised = any(map(self._is_quantised, self.rewritten))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy starts afresh.

    def _is_quantised(self, weight: str) -> bool:
        """Whether its layer is quantised, pruned or wrapped, and so cannot be traced as it was."""
        owner: Any = self.inventory.model
        for name in weight.split(".")[:-1]:
            if (owner := getattr(owner, name, None)) is None:
                return False
        if type(self.inventory.parameters.get(weight)) is nn.Parameter:
            return hasattr(owner, "weight_fake_quant")
        return bool(owner.state_dict())  # An `nn.Identity` in its place can.


# Code that runs while a graph is compiled can be handed constants only, so it finds its entry by key.
_ENTRIES: WeakValueDictionary[str, "Entry"] = WeakValueDictionary()


@dataclass(eq=False)
class Entry:
    """Stands before one method through which a folded model may be called."""

    model: nn.Module
    wiring: Wiring
    switches: list[str]  # Those that were on in the example.
    name: str
    method: Callable[..., Any]
    memory: _Memory | None = None
    key = ""

    def __post_init__(self) -> None:
        self.module = self.model.get_submodule(self.name)
        self.positional = positional_names(self.method)[1:]
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, key=str(id(self)))
        _ENTRIES[self.key] = self

    @torch.compiler.disable
    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Empty if the call is sure to pass. Else it is made under watch, and its output is in the list."""
        memory, tensors = self._memory(), list[Tensor]()
        if memory.quantised:
            self.check_switches(args, kwargs)
            return []
        # The counter grows whenever any module is hooked.
        state = RemovableHandle.next_id, torch.is_grad_enabled(), len(args), *kwargs
        key = hash((*state, *[signature(item, tensors) for item in (*args, *kwargs.values())]))
        known = memory.passed.get(key, [])
        if any(hold(reads, tensors) for reads in known):
            return []
        conditions, call = Conditions(tensors), partial(self.method, self.module, *args, **kwargs)
        graph, output = trace(
            memory.inventory, call, (args, kwargs), self.name, Folded(memory.writers, conditions)
        )
        self._require_same_wiring(graph, memory)
        if len(memory.passed) >= _MOST_SIGNATURES:
            memory.passed.clear()
        if conditions.foreseeable:
            memory.passed[key] = [*known[1 - _MOST_PATHS :], conditions.reads]
        return [output]

    def _memory(self) -> _Memory:
        if self.memory is None or not self.memory.inventory.is_current():
            with watching:  # The change may be no more than another thread's trace.
                if self.memory is None or not self.memory.inventory.is_current():
                    self.memory = _Memory(self.model, self.wiring)
        return self.memory

    def check_switches(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """All that can be checked of a call that cannot be traced."""
        for switch in switches_on(self.module, by_name(self.positional, args, kwargs)):
            # The example says nothing of the switches that a part takes from the whole.
            unknown = switch == HIDDEN_STATES_SWITCH if self.name else switch not in HARMLESS_SWITCHES
            if unknown and switch not in self.switches:
                raise TidnormError(f"The model was not folded with {switch}=True. {_WAY_OUT}")

    def _require_same_wiring(self, graph: Graph, memory: _Memory) -> None:
        join_repeated_calls(graph)
        regions = rescaled_regions(graph, memory.inventory.modules)
        for region, norm in regions.items():
            if region.pinned:
                raise TidnormError(
                    f"This call needs the true hidden state at {norm}, because {region.pinned}. "
                    f"The folded model holds a rescaled one there. {_WAY_OUT}"
                )
        wiring = wiring_of(graph, regions)
        misused = [name for name in graph.other_uses if name in memory.rewritten]
        for step in graph.calls():
            layer = step.weight.parameter if isinstance(step, Map) else step.key
            borrowed = isinstance(step, Map) and memory.rewritten.get(layer, step.module) != step.module
            if wiring.get(step.key) != self.wiring.get(step.key) or (borrowed and step.key not in wiring):
                misused.append(layer)
        if misused:
            raise TidnormError(
                f"This call connects {misused[0]} differently than the example it was folded with. {_WAY_OUT}"
            )


def guard(model: nn.Module, parts: Iterable[str], wiring: Wiring, switches: list[str]) -> None:
    for name in parts:
        module = model.get_submodule(name)
        for method in ["forward"] if name else _public_methods(module):
            entry = Entry(model, wiring, switches, name, getattr(type(module), method))
            setattr(module, method, update_wrapper(partial(_call, entry), getattr(module, method)))


def _public_methods(model: nn.Module) -> list[str]:
    """Those defined in the model's own file. A framework's, such as `generate`, go through `forward`."""
    kind = type(model)
    own = {name for base in kind.__mro__ if base.__module__ == kind.__module__ for name in vars(base)}
    public = (name for name in sorted(own) if not name.startswith("_") and not hasattr(nn.Module, name))
    return ["forward", *(name for name in public if inspect.isfunction(inspect.getattr_static(kind, name)))]


def _call(entry: Entry, /, *args: Any, **kwargs: Any) -> Any:
    if calls.checked:
        return entry.method(entry.module, *args, **kwargs)
    # One graph break inside a `try` leaves its frame eager for every model, so that frame is not this one.
    return _checked_call(entry, args, kwargs)


def _checked_call(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    calls.checked = True
    try:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            entry.check_switches(args, kwargs)
            values = [*args, *kwargs.values()]
            plain = all([item is None or isinstance(item, Tensor | bool | str) for item in values])  # noqa: C419
            if (
                torch.compiler.is_dynamo_compiling()
                and plain
                and (fault := _fault(entry.key, tuple(kwargs), *values))
            ):
                raise TidnormError(fault)
        elif outputs := entry.check(args, kwargs):
            return outputs[0]
        return entry.method(entry.module, *args, **kwargs)
    finally:
        calls.checked = False


@torch.compiler.assume_constant_result
def _fault(key: str, keywords: tuple[str, ...], *values: Any) -> str:
    """Check the call eagerly. The compiler comes here again for every call that would take another path."""
    count, before = len(values) - len(keywords), calls.checked
    copies = [value.detach().clone() if isinstance(value, Tensor) else value for value in values]
    calls.checked = True
    try:
        with torch.no_grad():
            _ENTRIES[key].check(tuple(copies[:count]), dict(zip(keywords, copies[count:], strict=True)))
    except TidnormError as error:
        return str(error)
    finally:
        calls.checked = before
    return ""
