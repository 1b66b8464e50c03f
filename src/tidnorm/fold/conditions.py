"""What the path of a call depends on, so that a later call can be known to take the same one.

Python code can see its arguments, the sizes of tensors, and the values that it reads out of them. The first
two make a call's signature. A value that follows from the arguments alone is computed again before each
later call. Any other cannot be foreseen, so a call that reads one vouches for no other.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tidnorm._core.tensors import PLAIN, children
from tidnorm.fold.graph import ByTensor
from tidnorm.fold.operations import Operation, adds_up_to_one

_DEPTH = 8  # Reaches the tensors in a key-value cache.


def signature(item: Any, tensors: list[Tensor], depth: int = _DEPTH) -> Hashable:
    """All of `item` but the values in its tensors, which are added to `tensors`."""
    if isinstance(item, Tensor):
        tensors.append(item)
        shape = tuple([part.shape for part in item.unbind()]) if item.is_nested else item.shape
        return item.dtype, item.device, shape
    if isinstance(item, PLAIN) or not depth:
        return repr(item) if isinstance(item, PLAIN) else id(item)
    if parts := [(key, signature(child, tensors, depth - 1)) for key, child in children(item)]:
        return type(item), *parts
    return (item.shape, item.tobytes()) if hasattr(item, "__array_interface__") else repr(item)


def _replaced(kind: type, function: Callable[[Any], Any], item: Any) -> Any:
    """The arguments of an operation, with `function` applied to each of that kind."""
    if type(item) in (tuple, list):
        return type(item)([_replaced(kind, function, part) for part in item])
    if type(item) is dict:
        return {key: _replaced(kind, function, part) for key, part in item.items()}
    if type(item) is slice:
        return slice(*_replaced(kind, function, (item.start, item.stop, item.step)))
    return function(item) if isinstance(item, kind) else item


@dataclass(eq=False)
class _Step:
    """An operation whose tensors are earlier steps. Without a function, it is the argument of that index."""

    function: Callable[..., Any] | None
    arguments: Any

    def run(self, inputs: list[Tensor], done: dict["_Step", Any]) -> Any:
        if self.function is None:
            return inputs[self.arguments]
        if self not in done:
            args, kwargs = _replaced(_Step, lambda step: step.run(inputs, done), self.arguments)
            done[self] = self.function(*args, **kwargs)
        return done[self]


Reads = list[tuple[_Step, Any]]


class Conditions:
    """The values that one call read, each with the way to compute it from the call's tensors."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self._steps, self._weights = ByTensor[_Step](), ByTensor[_Step | None]()
        for index, tensor in enumerate(inputs):
            self._steps.put(tensor, _Step(None, index))
        self.reads: Reads = []
        self.foreseeable = True

    def note(self, operation: Operation) -> None:
        known = [id(tensor) in self._steps for tensor in operation.tensors]
        if operation.in_place and known and known[0]:
            self._steps.forget_views(operation.tensors[0])
        elif all(known) and not operation.is_random:
            step = _step(operation, self._steps)
            if operation.reads_values:
                self.reads.append((step, _outcome(operation.result)))
            if isinstance(operation.result, Tensor):
                self._steps.put(operation.result, step)
            return
        self.foreseeable &= not operation.reads_values

    def note_mean(self, operation: Operation, hidden: Tensor, axis: int, finished: bool) -> None:
        """A weighted sum keeps the shift only if its weights add up to 1, so it is repeated on ones."""
        steps = {id(tensor): self._steps.get(id(tensor)) for tensor in operation.tensors}
        ones = _Step(torch.ones, ([hidden.narrow(axis, 0, 1).shape], {"device": hidden.device}))
        steps[id(hidden)] = self._weights.get(id(hidden), ones)
        unknown = [tensor for tensor in operation.tensors if steps[id(tensor)] is None]
        # Fractions that the model works out are a softmax or the like. Whole numbers are a mask.
        self.foreseeable &= all(tensor is hidden or bool(tensor.float().frac().any()) for tensor in unknown)
        self._weights.put(operation.result, step := None if unknown else _step(operation, steps))
        if finished and step:
            self.reads.append((_Step(adds_up_to_one, ([step], {})), True))


def _step(operation: Operation, steps: Mapping[int, _Step | None]) -> _Step:
    arguments = _replaced(Tensor, lambda tensor: steps[id(tensor)], (operation.args, operation.kwargs))
    return _Step(operation.function, arguments)


def hold(reads: Reads, inputs: list[Tensor]) -> bool:
    """Whether a call on these tensors would read the same values."""
    done: dict[_Step, Any] = {}
    return all(_outcome(step.run(inputs, done)) == seen for step, seen in reads)


def _outcome(result: Any) -> Any:
    if isinstance(result, Tensor | tuple):  # Only its size has reached Python.
        return signature(result, [])
    return result.tolist() if hasattr(result, "tolist") else result
