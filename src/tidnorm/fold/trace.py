"""Watch one call of a model, and record what reads and writes the tensors around its norms."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tidnorm._core import internals
from tidnorm._core.isolation import kept_tensors, override
from tidnorm._core.tensors import tensors_in
from tidnorm.fold.conditions import Conditions
from tidnorm.fold.graph import Graph, NormCall, Region, Value
from tidnorm.fold.maps import MapCall, MapFinder
from tidnorm.fold.modules import StandIn
from tidnorm.fold.operations import DROPOUTS, Operation, follow

_tracing = threading.RLock()  # Other threads may call the model meanwhile, but only one may watch it.


def trace(
    model: nn.Module,
    call: Callable[[], Any],
    inputs: Any,
    name: str = "",
    conditions: Conditions | None = None,
) -> tuple[Graph, Any]:
    """Run `call`, which passes `inputs` to the module `name` of `model`, and return its graph and output.

    With `conditions` the model is a folded one, whose user's hooks may look at whatever they like.
    """
    tracer = _Tracer(model, name, conditions)
    with _tracing, ExitStack() as stack:
        for path, module in model.named_modules():
            override(stack, module, "forward", partial(tracer.forward, path, module, module.forward))
            if conditions is not None and internals.has_hooks(module):
                hooked = partial(tracer.within, True, getattr(module, internals.AROUND_HOOKS))
                override(stack, module, internals.AROUND_HOOKS, hooked)
        with tracer:
            output = call()
    tracer.expose((output, inputs), "it is an output of the model")
    for path, tensor in kept_tensors(model):
        tracer.expose(tensor, f"{path or 'the model'} keeps it as an attribute")
    return tracer.graph, output


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, name: str, conditions: Conditions | None) -> None:
        super().__init__()
        self.graph = Graph()
        self._maps, self._conditions, self._training = MapFinder(model), conditions, model.training
        self._values = WeakIdKeyDictionary()
        self._scope = name
        self._thread, self._in_hook = threading.get_ident(), False

    def within(self, hook: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that is the user's hook, or is the model's own."""
        if threading.get_ident() != self._thread:
            return function(*args, **kwargs)
        before, self._in_hook = self._in_hook, hook
        try:
            return function(*args, **kwargs)
        finally:
            self._in_hook = before

    def forward(self, name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        caller, self._scope = self._scope, name
        self._cross((args, kwargs), caller)
        try:
            if isinstance(module, StandIn):
                with internals.unwatched():
                    output = self._record_norm(
                        module, tensors_in((args, kwargs))[0], forward(*args, **kwargs)
                    )
            elif type(module).forward is nn.MultiheadAttention.forward:
                with internals.unwatched():  # So it takes its fused path, and rounds as in any other call.
                    output = forward(*args, **kwargs)
                    for call in self._maps.in_attention(name, Operation(forward, args, kwargs, output)):
                        self._record_map(call)
            else:
                output = self.within(False, forward, *args, **kwargs)
            self._cross(output, caller)
            return output
        finally:
            self._scope = caller

    def expose(self, item: Any, reason: str) -> None:
        for tensor in tensors_in(item):
            if (value := self._read(tensor)) is not None:
                value.region.pin(reason)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = Operation(func, args, kwargs or {}, result)
        if self._in_hook:
            self._record_in_hook(operation)
        elif not operation.is_metadata:
            if self._conditions is not None:
                self._conditions.note(operation)
            with torch.no_grad():
                self._record(operation)
        return result

    def _cross(self, item: Any, caller: str) -> None:
        if self._conditions is None:
            values = [self._values[tensor] for tensor in tensors_in(item) if tensor in self._values]
            self.graph.boundary[self._scope] += values
            self.graph.visible[self._scope] += values
            self.graph.visible[caller] += values

    def _lookup(self, item: Any) -> Value | None:
        return self._values.get(item) if isinstance(item, Tensor) else None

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
        self._values[tensor] = value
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
        result = self._bind(output, Value(Region(), axis, shift=1.0), alias=source)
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
            call.map.result = self._bind(call.output, Value(Region(), call.axis, writer=call.map))
        self.graph.maps.append(call.map)

    def _record_in_hook(self, operation: Operation) -> None:
        """What a hook makes of a hidden state does no harm unless the model goes on with it."""
        values = [value for value in map(self._lookup, operation.inputs()) if value is not None]
        for tensor in (
            tensors_in(operation.args[0] if operation.in_place else operation.result) if values else ()
        ):
            if operation.in_place or self._lookup(tensor) is None:
                aliases = [alias for value in values for alias in (value, *value.aliases)]
                self._values[tensor] = Value(Region(), -1, aliases=aliases, spoiled="a hook changes it")

    def _record(self, operation: Operation) -> None:
        inputs, scope = operation.inputs(), self._scope
        if isinstance(operation.result, bool) and operation.reads_values:
            self.graph.branching.add(scope)
        if not inputs or self._maps.is_view(operation):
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
        if self._training and operation.name in DROPOUTS:
            operation.name = "clone"  # It keeps the mean of a rescaled tensor too, which is all it promises.
        carried, results = follow(operation, self._lookup, self._maps.constant) or ([], [])
        for value in values:
            if value in carried:
                carried[0].region.join(value.region)
            else:
                value.region.pin(f"{place} reads it")
        if self._conditions is not None and results and results[0].pooling:
            for tensor in inputs:
                self._conditions.note_weights(tensor)
        if operation.in_place and (target := self._lookup(inputs[0])) is not None:
            for alias in target.aliases:
                alias.spoiled = "the model changes it in place and still needs the old value"
            if not results:
                self._bind(inputs[0], Value(target.region, target.axis), alias=target)
        first = self._lookup(inputs[0])
        for tensor, value in zip(tensors_in(operation.result), results, strict=False):
            shared = (
                tensor.is_nested
                or tensor.untyped_storage().data_ptr() == inputs[0].untyped_storage().data_ptr()
            )
            self._bind(tensor, value, alias=first if shared else None)
