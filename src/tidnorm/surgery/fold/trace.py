"""Watch one call of a model, and record what reads and writes the tensors around its norms."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tidnorm.surgery.fold.graph import Graph, NormCall, Region, Value
from tidnorm.surgery.fold.maps import MapFinder, Site
from tidnorm.surgery.fold.modules import StandIn
from tidnorm.surgery.fold.operations import Operation, follow, tensors_in

_KEPT_DEPTH = 4  # Reaches into a cache, but not through a trainer into its data.


def trace(model: nn.Module, call: Callable[[], Any], inputs: Any, name: str = "") -> tuple[Graph, Any]:
    """Run `call`, which passes `inputs` to the module `name` of `model`, and return its graph and output."""
    tracer = _Tracer(model, name)
    with ExitStack() as hooks:
        for path, module in model.named_modules():
            enter, leave = partial(tracer.enter, path), partial(tracer.leave, path)
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(
                module.register_forward_hook(leave, with_kwargs=True, prepend=True, always_call=True)
            )
        with tracer, tracer.unwatched:  # Ctrl-C skips the hook that would resume watching.
            output = call()
    tracer.expose((output, inputs), "it is an output of the model")
    for path, tensor in kept_tensors(model):
        tracer.expose(tensor, f"{path or 'the model'} keeps it as an attribute")
    return tracer.graph, output


def kept_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors other than parameters that each module holds."""
    seen: set[int] = set()
    for name, module in model.named_modules():
        for key, item in list(vars(module).items()):
            if item is not None and key not in ("_modules", "_parameters"):
                yield from ((name, tensor) for tensor in reachable_tensors(item, _KEPT_DEPTH, seen))


def reachable_tensors(item: Any, depth: int = 32, seen: set[int] | None = None) -> Iterator[Tensor]:
    """The tensors in containers and in the attributes of plain objects, such as a key-value cache."""
    seen = set() if seen is None else seen
    if isinstance(item, Tensor):
        yield item
    elif depth and not (
        isinstance(item, int | float | str | ModuleType) or id(item) in seen or callable(item)
    ):
        seen.add(id(item))
        if isinstance(item, Mapping):
            children = list(item.values())
        elif isinstance(item, list | tuple | set):
            children = list(item)
        else:
            children = list(getattr(item, "__dict__", {}).values())
            children += [getattr(item, slot, None) for slot in getattr(type(item), "__slots__", ())]
        for child in children:
            yield from reachable_tensors(child, depth - 1, seen)


def _is_leaf(module: nn.Module) -> bool:
    # Unwatched, attention takes the same fused path as in any other call, and so rounds the same way.
    return isinstance(module, StandIn) or type(module).forward is nn.MultiheadAttention.forward


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.graph = Graph()
        self._maps = MapFinder(model)
        self._values = WeakIdKeyDictionary()
        self._scope = [name]
        self._thread = threading.get_ident()
        self.unwatched = ExitStack()

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            self._cross(name, (args, kwargs), self._scope[-1])
            self._scope.append(name)
            if _is_leaf(module):
                self.unwatched.enter_context(torch._C.DisableTorchFunction())

    def leave(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> Any:
        if threading.get_ident() != self._thread:
            return None
        if _is_leaf(module):
            with self.unwatched:
                if isinstance(module, StandIn) and output is not None:
                    output = self._record_norm(module, next(tensors_in((args, kwargs))), output)
                elif output is not None:
                    for site in self._maps.in_attention(
                        name, Operation(module.forward, args, kwargs, output)
                    ):
                        self._record_map(site)
        self._scope.pop()
        self._cross(name, output, self._scope[-1])
        return output

    def expose(self, item: Any, reason: str) -> None:
        for tensor in reachable_tensors(item):
            if (value := self._read(tensor)) is not None:
                value.region.pin(reason)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with torch.no_grad():
            self._record(Operation(func, args, kwargs or {}, result))
        return result

    def _cross(self, name: str, item: Any, caller: str) -> None:
        values = [self._values[tensor] for tensor in tensors_in(item) if tensor in self._values]
        self.graph.boundary[name] += values
        self.graph.visible[name] += values
        self.graph.visible[caller] += values

    def _lookup(self, item: Any) -> Value | None:
        return self._values.get(item) if isinstance(item, Tensor) else None

    def _read(self, tensor: Tensor) -> Value | None:
        value = self._lookup(tensor)
        if value is not None:
            value.reads += 1
            if value.overwritten:
                for alias in value.aliases:
                    alias.region.pin("the model changes it in place and still needs the old value")
            self._maps.check_unbiased_read(value)
        return value

    def _bind(self, tensor: Tensor, value: Value, alias: Value | None = None) -> Value:
        value.aliases = [] if alias is None else alias.aliases
        value.aliases.append(value)
        self._values[tensor] = value
        self.graph.visible[self._scope[-1]].append(value)
        return value

    def _source(self, tensor: Tensor, axis: int) -> Value:
        """The value that a map or a norm reads along `axis`."""
        reader = self._scope[-1] or "the model"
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
            output = x.clone() if self._maps.parameter_behind(x) else x[...]
        result = self._bind(output, Value(Region(), axis, shift=1.0), alias=source)
        self.graph.norms.append(NormCall(module.name, source, result))
        return output

    def _record_map(self, site: Site) -> None:
        if site.map is None:
            self.expose(site.input, f"the weights of {self._scope[-1]} are computed, not stored")
            return
        if site.input is not None:
            site.map.source = self._source(site.input, site.axis)
            if site.cannot_read:
                site.map.source.region.pin(site.cannot_read)
        if site.output is not None:
            site.map.result = self._bind(site.output, Value(Region(), site.axis, writer=site.map))
        self.graph.maps.append(site.map)

    def _record(self, operation: Operation) -> None:
        inputs = operation.inputs()
        if not inputs or self._maps.is_view(operation):
            return
        if (site := self._maps.in_operation(self._scope[-1], operation)) is not None:
            self._record_map(site)
            return
        if (biased := self._maps.attach_bias(operation, self._lookup)) is not None:
            self._bind(operation.result, biased)
            return
        place = f"{operation.name} in {self._scope[-1] or 'the model'}"
        for name in filter(None, map(self._maps.parameter_behind, inputs)):
            self.graph.other_uses.setdefault(name, place)
        values = [value for value in map(self._read, inputs) if value is not None]
        if not values:
            return
        carried, results = follow(operation, self._lookup) or ([], [])
        for value in values:
            if value in carried:
                carried[0].region.join(value.region)
            else:
                value.region.pin(f"{place} reads it")
        if operation.in_place and (target := self._lookup(inputs[0])) is not None:
            for alias in target.aliases:
                alias.overwritten = True
            if not results:
                self._bind(inputs[0], Value(target.region, target.axis), alias=target)
        first = self._lookup(inputs[0])
        for tensor, value in zip(tensors_in(operation.result), results, strict=False):
            shared = tensor.untyped_storage().data_ptr() == inputs[0].untyped_storage().data_ptr()
            self._bind(tensor, value, alias=first if shared else None)
