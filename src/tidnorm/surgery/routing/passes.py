"""What is remembered of a forward pass: for checkpointing to recompute it, and to catch shared norms."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tidnorm.errors import MaskError, TidnormError


def next_node_number() -> int:
    """Autograd numbers its nodes in the order they are made, which ties a node to the pass that made it."""
    return torch._C._autograd._get_sequence_nr()


class Use(NamedTuple):
    mask: Tensor | None
    spans: list[list[int]]  # Those of the calls around the norm, innermost first.


class Pass:
    """The masks that the norms used in one call of the model."""

    def __init__(self, span: list[int], uses: dict[str, list[Use]]) -> None:
        self.span, self.uses = span, uses


class Passes:
    """The passes whose backward may still come. Each is kept alive by its own graph."""

    def __init__(self) -> None:
        self._alive: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._latest: Pass | None = None  # Its output may be a structure in which no tensor is found.

    def __reduce__(self) -> tuple[Any, ...]:
        return Passes, ()

    def keep(self, span: list[int], uses: dict[str, list[Use]], output: Any) -> None:
        finished = Pass(span, uses)
        self._alive.add(finished)
        self._latest = finished
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.metadata[finished] = None  # type: ignore[index]

    def recall(self, name: str) -> Use | None:
        """The use of a norm that the running backward pass is recomputing."""
        node = torch._C._current_autograd_node()
        if node is None:
            return None
        number = node._sequence_nr()
        uses = [use for kept in self._alive if _holds(kept.span, number) for use in kept.uses.get(name, ())]
        if len(uses) > 1:
            # Two towers: the right one is in the narrowest call that also made this node.
            widths = [min(end - start for start, end in use.spans if start <= number < end) for use in uses]
            uses = [use for use, width in zip(uses, widths, strict=True) if width == min(widths)]
        if len({id(use.mask) for use in uses}) > 1:
            raise MaskError(
                f"{name} ran with several masks in one pass, and checkpointing is recomputing one of them. "
                "Convert the module that is called several times instead of the model around it."
            )
        return uses[0] if uses else None


def _holds(span: list[int], number: int) -> bool:
    return span[0] <= number < span[1]


def check_repeated(name: str, norm: nn.Module, x: Tensor, count: int, same_call: bool) -> None:
    """Allow a norm's second use in a pass only as a pass of its own, as with two towers."""
    declared = getattr(norm, "passes_per_step", 1) >= count
    if (same_call and not declared) or not _is_independent(x, getattr(norm, "weight", None)):
        raise TidnormError(
            f"{name} is a shared norm: it runs several times in one pass, and one set of statistics cannot "
            "serve several depths or chunks. Give each use its own norm, or leave this one out with include=."
        )
    if getattr(norm, "total_steps", None) is not None and not declared:
        raise TidnormError(
            f"{name} is shared by {count} or more towers, so its schedule would run too fast. "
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
