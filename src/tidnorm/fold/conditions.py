"""What the path of a call depends on, so that a later call can be known to take the same one.

Python code can see its arguments, the sizes of tensors, and the values that it reads out of them. The first
two make a call's signature. A value that follows from the arguments alone is computed again before each
later call. Any other cannot be foreseen, so a call that reads one vouches for no other.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tidnorm._core.internals import tree_map_only
from tidnorm._core.tensors import PLAIN, children
from tidnorm.fold.operations import Operation

_DEPTH = 8  # Reaches the tensors in a key-value cache.


def signature(item: Any, tensors: list[Tensor], depth: int = _DEPTH) -> Hashable:
    """All of `item` but the values in its tensors, which are added to `tensors`."""
    if isinstance(item, Tensor):
        tensors.append(item)
        return item.dtype, tuple([part.shape for part in item.unbind()]) if item.is_nested else item.shape
    if isinstance(item, PLAIN) or not depth:
        return repr(item) if isinstance(item, PLAIN) else id(item)
    parts = [(key, signature(child, tensors, depth - 1)) for key, child in children(item)]
    return type(item), *parts


@dataclass(eq=False)
class _Step:
    """An operation whose tensors are earlier steps. Without a function, it is the argument of that index."""

    function: Callable[..., Any] | None
    arguments: Any

    def run(self, inputs: list[Tensor], done: dict["_Step", Any]) -> Any:
        if self.function is None:
            return inputs[self.arguments]
        if self not in done:
            args, kwargs = tree_map_only(_Step, lambda step: step.run(inputs, done), self.arguments)
            done[self] = self.function(*args, **kwargs)
        return done[self]


class Conditions:
    """The values that one call read, each with the way to compute it from the call's tensors."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self._steps = WeakIdKeyDictionary({tensor: _Step(None, index) for index, tensor in enumerate(inputs)})
        self._reads: list[tuple[_Step, Any]] = []
        self.foreseeable = True

    def note(self, operation: Operation) -> None:
        known = all(tensor in self._steps for tensor in operation.tensors)
        if operation.in_place and operation.tensors and operation.tensors[0] in self._steps:
            self._steps.clear()  # Its views have changed too.
        elif known and not operation.is_random:
            step = _Step(
                operation.function, tree_map_only(Tensor, self._steps.get, (operation.args, operation.kwargs))
            )
            if operation.reads_values:
                self._reads.append((step, _outcome(operation.result)))
            if isinstance(operation.result, Tensor):
                self._steps[operation.result] = step
            return
        self.foreseeable &= not operation.reads_values

    def note_weights(self, weights: Tensor) -> None:
        """A mean over tokens takes the shift with it only where it has a token."""
        if weights in self._steps:
            self._reads.append((_Step(_empty_lines, ((self._steps[weights],), {})), _empty_lines(weights)))

    def hold(self, inputs: list[Tensor]) -> bool:
        done: dict[_Step, Any] = {}
        return all(_outcome(step.run(inputs, done)) == seen for step, seen in self._reads)


def _outcome(result: Any) -> Any:
    if isinstance(result, Tensor | tuple):  # Only its size has reached Python.
        return signature(result, [])
    return result.tolist() if hasattr(result, "tolist") else result


def _empty_lines(weights: Tensor) -> list[bool]:
    return [bool(weights.any(axis).all()) for axis, size in enumerate(weights.shape) if size > 1 or not axis]
