"""What is remembered of a forward pass: for checkpointing to recompute it, and to catch shared norms."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tidnorm._core.errors import MaskError, TidnormError
from tidnorm._core.internals import running_node_number
from tidnorm._core.models import Transient
from tidnorm._core.tensors import tensors_in


class Use(NamedTuple):
    mask: Tensor | None
    spans: list[list[int]]  # Those of the calls around the norm, innermost first.
    source: Tensor | None  # The argument that the mask was read from.


class _Pass(dict[Any, list[Use]]):
    """The masks that the norms used in one call of the model."""


class Passes(Transient):
    """The passes whose backward may still come. Each is kept alive by its own graph."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()

    def keep(self, uses: dict[Any, list[Use]], output: Any) -> None:
        self._latest = finished = _Pass(uses)  # Its output may be a structure in which no tensor is found.
        self._alive[id(finished)] = finished
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata[id(finished)] = finished  # type: ignore[index]

    def recall(self, key: Any, name: str) -> Use | None:
        """The use of a norm that the running backward pass is recomputing."""
        number = running_node_number()
        widths = [
            (min(around), use)
            for kept in (self._alive.values() if number is not None else ())
            for use in kept.get(key, ())
            if (around := [end - start for start, end in use.spans if start <= number < end])  # type: ignore[operator]
        ]
        # Of two towers, the right one is in the narrowest call that also made this node.
        uses = [use for width, use in widths if width == min(width for width, _ in widths)]
        if len({id(use.mask) for use in uses}) > 1:
            raise MaskError(
                f"{name} ran with several masks in one pass, and checkpointing is recomputing one of them. "
                "Convert the module that is called several times instead of the model around it."
            )
        return uses[0] if uses else None


def check_repeated(name: str, norm: nn.Module, x: Tensor, uses: list[Use]) -> None:
    """Allow a norm's second use in a pass only as a pass of its own, as with two towers."""
    declared, (before, last) = getattr(norm, "passes_per_step", 1) >= len(uses), uses[-2:]
    if torch.compiler.is_dynamo_compiling():  # There is no graph to look at, but a tower has its own mask.
        apart = declared if last.source is None else last.source is not before.source
    else:
        apart = _is_independent(x, getattr(norm, "weight", None))
    if not apart or (before.spans[0] is last.spans[0] and not declared):
        raise TidnormError(
            f"{name} is a shared norm: it runs several times in one pass, and one set of statistics cannot "
            "serve several depths or chunks. Give each use its own norm, or leave this one out with include=."
        )
    if getattr(norm, "total_steps", None) is not None and not declared:
        raise TidnormError(
            f"{name} is shared by {len(uses)} or more towers, so its schedule would run too fast. "
            "Set passes_per_step to the number of towers times the accumulation steps."
        )


def _is_independent(x: Tensor, weight: Tensor | None) -> bool:
    """Whether autograd shows that `x` owes nothing to the norm that holds `weight`."""
    if weight is None or not weight.requires_grad or not torch.is_grad_enabled():
        return False
    seen, waiting = set(), [x.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if getattr(node, "variable", None) is weight:
            return False
        seen.add(node)
        waiting.extend(earlier for earlier, _ in node.next_functions)
    return True
