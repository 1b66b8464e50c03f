"""Finding and changing the tensors in a batch, an output or any other structure."""

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor

from tidnorm._core.internals import tree_map_only

Path = tuple[Any, ...]  # Keys and indices. An attribute's name starts with a dot.

PLAIN = (int, float, str, NoneType, slice, ModuleType)


def named_tensors(item: Any, depth: int = 32, seen: set[int] | None = None) -> list[tuple[Path, Tensor]]:
    """The tensors in containers, and in the attributes of plain objects such as a key-value cache."""
    if isinstance(item, Tensor):
        return [((), item)]
    if not depth or isinstance(item, PLAIN):
        return []
    if depth > 1:
        seen = set() if seen is None else seen
        if id(item) in seen:
            return []
        seen.add(id(item))
    return [
        ((key, *path), tensor)
        for key, child in children(item)
        for path, tensor in named_tensors(child, depth - 1, seen)
    ]


def children(item: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(item, Mapping):
        return item.items()
    if isinstance(item, list | tuple | set) and not hasattr(item, "_fields"):
        return enumerate(item)
    own = getattr(item, "_fields", None) or getattr(type(item), "__slots__", ())
    names = () if callable(item) else (*getattr(item, "__dict__", ()), *own)
    return [(f".{name}", getattr(item, name, None)) for name in names]


def tensors_in(item: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(item)]


def map_tensors(function: Callable[[Tensor], Any], item: Any) -> Any:
    return tree_map_only(Tensor, function, item)


def widened(tensor: Tensor) -> Tensor:
    """The tensor in at least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def real_rows(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """One row of channels for each real token."""
    return tensor.flatten(0, -2) if mask is None else tensor[mask]
