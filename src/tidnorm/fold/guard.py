"""Keep a folded model right on the paths that its example did not take.

Rescaled hidden states are right only for the maps that were rewritten to read them. Another flag, size or
value may hand them to something else, or to the caller. So a call is traced, and refused unless every
rescaled tensor goes where it went in the example. Only a call that is sure to take the path of one that has
passed runs freely.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable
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
from tidnorm._core.models import Transient
from tidnorm.fold.conditions import Conditions, signature
from tidnorm.fold.constraints import join_repeated_calls
from tidnorm.fold.graph import Graph, Map, Region
from tidnorm.fold.modules import Absorbed, calls
from tidnorm.fold.trace import trace

# For each map or norm that touches a rescaled tensor: whose scale it reads, with which shift, and writes.
Wiring = dict[str, list[Any]]

_WAY_OUT = "Fold with an example that makes this call, or use the unfolded model."
_UNTOUCHED = [None, None, None]
_MOST_SIGNATURES, _MOST_PATHS = 16_384, 8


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
        source = [reads + call.source.gains, call.source.shift] if call.source and reads else [None, None]
        wiring[call.key] = [*source, writes]
    return {key: wires for key, wires in wiring.items() if wires != _UNTOUCHED}


def switches_on(module: nn.Module, arguments: dict[str, Any]) -> list[str]:
    """The arguments that are True, with the one setting that Hugging Face models also take from a config."""
    from_config = setting(module, HIDDEN_STATES_SWITCH) and arguments.get(HIDDEN_STATES_SWITCH) is None
    return [name for name, value in arguments.items() if value is True] + [HIDDEN_STATES_SWITCH] * bool(
        from_config
    )


class _Passed(Transient, dict[Hashable, list[Conditions]]):
    """By signature, the conditions under which a call has passed."""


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
    key = ""

    def __post_init__(self) -> None:
        self.module, self.passed = self.model.get_submodule(self.name), _Passed()
        self.positional = positional_names(self.method)[1:]
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, key=str(id(self)))
        _ENTRIES[self.key] = self

    @torch.compiler.disable
    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Empty if the call is sure to pass. Else it is made under watch, and its output is in the list."""
        module, tensors = self.module, list[Tensor]()
        flags = [value for value in list(vars(module).values()) if isinstance(value, int | float | str)]
        # The counter grows whenever any module is hooked.
        state = (
            RemovableHandle.next_id,
            torch.is_grad_enabled(),
            setting(module, HIDDEN_STATES_SWITCH),
            len(args),
        )
        key = *state, *flags, *kwargs, *[signature(item, tensors) for item in (*args, *kwargs.values())]
        known = self.passed.get(key, [])
        if any(conditions.hold(tensors) for conditions in known):
            return []
        conditions, outputs = Conditions(tensors), []
        if self._is_quantised():
            self.check_switches(args, kwargs)
        else:
            call = partial(self.method, module, *args, **kwargs)
            graph, output = trace(self.model, call, (args, kwargs), self.name, conditions)
            self._require_same_wiring(graph)
            outputs.append(output)
        if len(self.passed) >= _MOST_SIGNATURES:
            self.passed.clear()
        if conditions.foreseeable:
            self.passed[key] = [*known[1 - _MOST_PATHS :], conditions]
        return outputs

    def check_switches(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """All that can be checked of a call that cannot be traced."""
        for switch in switches_on(self.module, by_name(self.positional, args, kwargs)):
            # The example says nothing of the switches that a part takes from the whole.
            unknown = switch == HIDDEN_STATES_SWITCH if self.name else switch not in HARMLESS_SWITCHES
            if unknown and switch not in self.switches:
                raise TidnormError(f"The model was not folded with {switch}=True. {_WAY_OUT}")

    def _is_quantised(self) -> bool:
        """Whether the rewritten weights are no longer used as they are."""
        plain = {name for name, weight in self.model.named_parameters() if type(weight) is nn.Parameter}
        rounds = any(
            type(m).__module__.startswith(("torch.ao.", "torchao.")) and hasattr(m, "weight_fake_quant")
            for m in self.model.modules()
        )
        return rounds or not all(key.split(":")[1] in plain for key in self.wiring if ":" in key)

    def _require_same_wiring(self, graph: Graph) -> None:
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
            if wiring.get(step.key) != self.wiring.get(step.key):
                layer = step.weight.parameter if isinstance(step, Map) else step.key
                raise TidnormError(
                    f"This call connects {layer} differently than the example it was folded with. {_WAY_OUT}"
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
    calls.checked = True
    try:  # After a graph break in here, such as a branch on a value, the compiler leaves this frame eager.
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
