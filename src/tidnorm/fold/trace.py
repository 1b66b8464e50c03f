"""Watch one call of a model, and record what reads and writes the tensors around its norms."""

import threading
from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tidnorm._core import internals
from tidnorm._core.isolation import kept_tensors, override
from tidnorm._core.tensors import tensors_in
from tidnorm.fold.conditions import Conditions
from tidnorm.fold.graph import ByTensor, Graph, NormCall, Region, Value, share_memory
from tidnorm.fold.inventory import Inventory, watching
from tidnorm.fold.maps import MapCall, MapFinder
from tidnorm.fold.modules import Absorbed, StandIn
from tidnorm.fold.operations import DROPOUTS, Operation, follow, only_describes

_HOOKED = "a hook changes it"
_TRUE = "it meets a tensor that was not rescaled"


class Folded(NamedTuple):
    """Tells a trace that the model is folded: only rescaled tensors matter, and hooks may read them."""

    writers: Container[str]  # The keys of the maps whose output is rescaled.
    conditions: Conditions


def trace(
    inventory: Inventory, call: Callable[[], Any], inputs: Any, name: str = "", folded: Folded | None = None
) -> tuple[Graph, Any]:
    """Run `call`, which passes `inputs` to the model's module `name`, and return its graph and output."""
    tracer = _Tracer(inventory, name, folded)
    # A compiled part would hide its operations, or compile the tracer.
    with watching, torch.compiler.set_stance("force_eager"), ExitStack() as stack:
        for path, module in inventory.modules.items():
            override(stack, module, "forward", partial(tracer.forward, path, module, module.forward))
            if folded and internals.has_hooks(module):
                hooked = partial(tracer.hooked, module, getattr(module, internals.AROUND_HOOKS))
                override(stack, module, internals.AROUND_HOOKS, hooked)
        with tracer:
            output = call()
    tracer.expose((output, inputs), "it is an output of the model")
    tracer.expose_kept(inventory.model)
    return tracer.graph, output


class _Tracer(TorchFunctionMode):
    def __init__(self, inventory: Inventory, name: str, folded: Folded | None) -> None:
        super().__init__()
        self.graph = Graph()
        self._maps, self._folded, self._training = MapFinder(inventory), folded, inventory.model.training
        self._values = ByTensor[Value]()
        self._scope, self._thread = name, threading.get_ident()
        self._in_hook: nn.Module | None = None  # The module whose hook is running.

    def hooked(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a module with its hooks."""
        if threading.get_ident() != self._thread or self._in_hook is not None:
            return call(*args, **kwargs)
        self._in_hook = module
        try:
            return call(*args, **kwargs)
        finally:
            self._in_hook = None

    def forward(self, name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller, hook = self._scope, self._in_hook
        # A module that a hook calls, such as an observer, is part of that hook.
        if threading.get_ident() != self._thread or hook not in (None, module):
            return forward(*args, **kwargs)
        self._scope, self._in_hook = name, None
        self._cross((args, kwargs), caller)
        try:
            if isinstance(module, StandIn):
                with internals.unwatched():
                    x = args[0] if args else kwargs["x"]
                    output = self._record_norm(module, x, forward(*args, **kwargs))
            elif type(module).forward is nn.MultiheadAttention.forward:
                with internals.unwatched():  # So it takes its fused path, and rounds as in any other call.
                    output = forward(*args, **kwargs)
                    operation = Operation(type(module).forward, args, kwargs, output)
                    for call in self._maps.in_attention(name, operation):
                        self._record_map(call)
            else:
                output = forward(*args, **kwargs)
            self._cross(output, caller)
            return output
        finally:
            self._scope, self._in_hook = caller, hook

    def expose_kept(self, model: nn.Module) -> None:
        """The tensors that modules hold on to, but for what hooks made, such as an observer's range."""
        alive = {key: value for key, value in self._values.copy().items() if value.spoiled != _HOOKED}
        # The search takes as long as a small model's call, and mostly there is nothing to find.
        if any(value.spoiled or not value.region.pinned for value in alive.values()):
            for path, tensor in kept_tensors(model):
                if id(tensor) in alive:
                    self.expose(tensor, f"{path or 'the model'} keeps it as an attribute")

    def _is_true(self, value: Value) -> bool:
        return bool(self._folded and value.region.pinned) and len(value.aliases) < 2

    def expose(self, item: Any, reason: str) -> None:
        for tensor in tensors_in(item):
            if (value := self._read(tensor)) is not None:
                value.region.pin(reason)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if only_describes(func, result):
            return result
        operation = Operation(func, args, kwargs or {}, result)
        if self._in_hook is not None:
            self._record_in_hook(operation)
            return result
        if self._folded:
            self._folded.conditions.note(operation)
        elif isinstance(result, bool) and operation.reads_values:
            self.graph.branching.add(self._scope)
        inputs = operation.inputs()
        if any(id(tensor) in self._values or self._maps.constant(tensor) for tensor in inputs):
            self._record(operation, inputs)
        return result

    def _cross(self, item: Any, caller: str) -> None:
        if not self._folded:
            values = [value for value in map(self._lookup, tensors_in(item)) if value is not None]
            self.graph.boundary[self._scope] += values
            self.graph.visible[self._scope] += values
            self.graph.visible[caller] += values

    def _lookup(self, item: Any) -> Value | None:
        return self._values.get(id(item))

    def _read(self, tensor: Tensor) -> Value | None:
        value = self._lookup(tensor)
        if value is not None:
            value.reads += 1
            for alias in value.aliases if value.spoiled else ():
                alias.region.pin(str(value.spoiled))
            self._maps.check_unbiased_read(value)
        return value

    def _bind(self, tensor: Tensor, value: Value, alias: Value | None = None) -> Value:
        value.aliases = [] if alias is None else alias.aliases
        value.aliases.append(value)
        self._values.put(tensor, value)
        self.graph.visible[self._scope].append(value)
        return value

    def _source(self, tensor: Tensor, axis: int) -> Value:
        """The value that a map or a norm reads along `axis`."""
        reader = self._scope or "the model"
        value = self._read(tensor)
        if parameter := self._maps.parameter_behind(tensor):
            self.graph.other_uses.setdefault(parameter, reader)
        if value is None:
            return self._bind(tensor, Value(Region("it is added to a tensor that cannot be rescaled"), axis))
        if value.axis != axis:
            value.region.pin(f"{reader} mixes it along another axis than its channels")
        if value.pooling:
            value.region.pin(f"{reader} reads it masked or summed over tokens")
        return value

    def _record_norm(self, module: StandIn, x: Tensor, output: Tensor) -> Tensor:
        axis = 1 - x.ndim if module.layout.channels_first else -1
        source = self._source(x, axis)
        if output is x:  # The two are different values, so they need different objects.
            output = x.clone() if self._maps.parameter_behind(x) or x.is_nested else x[...]
        region = Region(
            _TRUE if self._folded and not (isinstance(module, Absorbed) and module.onward) else None
        )
        result = Value(region, axis, shift=1.0)
        self._bind(output, result, alias=source)
        self.graph.norms.append(NormCall(module.name, source, result))
        return output

    def _record_map(self, call: MapCall) -> None:
        if call.map is None:
            self.expose(call.input, f"the weights of {self._scope} are computed, not stored")
            return
        if call.input is not None:
            call.map.source = self._source(call.input, call.axis)
            if call.cannot_read:
                call.map.source.region.pin(call.cannot_read)
        if call.output is not None:
            region = Region(_TRUE if self._folded and call.map.key not in self._folded.writers else None)
            call.map.result = self._bind(call.output, Value(region, call.axis, writer=call.map))
        self.graph.maps.append(call.map)

    def _record_in_hook(self, operation: Operation) -> None:
        """What a hook makes of a hidden state does no harm unless the model goes on with it."""
        values = [value for value in map(self._lookup, operation.inputs()) if value is not None]
        for tensor in (operation.tensors[:1] if operation.in_place else operation.results) if values else ():
            if operation.in_place or self._lookup(tensor) is None:
                aliases = [alias for value in values for alias in (value, *value.aliases)]
                self._values.put(tensor, Value(Region(), -1, aliases=aliases, spoiled=_HOOKED))

    def _record(self, operation: Operation, inputs: list[Tensor]) -> None:
        scope = self._scope
        if self._maps.is_view(operation):
            return
        if (call := self._maps.in_operation(scope, operation)) is not None:
            self._record_map(call)
            return
        if (biased := self._maps.attach_bias(operation, self._lookup)) is not None:
            self._bind(operation.result, biased)
            return
        place = f"{operation.name} in {scope or 'the model'}"
        for name in filter(None, map(self._maps.parameter_behind, inputs)):
            self.graph.other_uses.setdefault(name, place)
        values = [value for value in map(self._read, inputs) if value is not None]
        if not values:
            self._maps.note_constant(operation)
            return
        if all(map(self._is_true, values)):
            return
        if self._training and operation.name in DROPOUTS:
            operation.name = "clone"  # It keeps the mean of a rescaled tensor too, which is all it promises.
        with torch.no_grad():
            carried, results = follow(operation, self._lookup, self._maps.constant) or ([], [])
        for value in values:
            if value in carried:
                carried[0].region.join(value.region)
            else:
                value.region.pin(f"{place} reads it")
        if self._folded and results and (results[0].pooling or carried[0].pooling):
            hidden = next(tensor for tensor in inputs if self._lookup(tensor) is carried[0])
            self._folded.conditions.note_mean(operation, hidden, carried[0].axis, not results[0].pooling)
        if operation.in_place and (target := self._lookup(inputs[0])) is not None:
            for alias in target.aliases:
                alias.spoiled = "the model changes it in place and still needs the old value"
            if not results:
                self._bind(inputs[0], Value(target.region, target.axis), alias=target)
        first = self._lookup(inputs[0])
        for tensor, value in zip(operation.results, results, strict=False):
            self._bind(tensor, value, alias=first if share_memory(tensor, inputs[0]) else None)
