"""Calling a model on a batch: a tensor, a tuple of positional arguments or a mapping of keyword arguments."""

import random
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, signature
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tidnorm._core.errors import InputError
from tidnorm._core.models import device_of, unwrap
from tidnorm._core.tensors import map_tensors

Batch = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
Item = TypeVar("Item")


class Inputs(NamedTuple):
    """What a model takes of a batch, by name, the positional arguments first."""

    values: dict[str, Any]
    positional: int

    def split(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        items = list(self.values.items())
        return tuple(value for _, value in items[: self.positional]), dict(items[self.positional :])

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.values.items() if isinstance(value, Tensor)}

    def changed(self, values: Mapping[str, Any]) -> "Inputs":
        return Inputs({**self.values, **values}, self.positional)

    def run(self, model: nn.Module) -> Any:
        """On copies, because a model may write into its input."""
        args, kwargs = map_tensors(Tensor.clone, self.split())
        return model(*args, **kwargs)


def arguments(batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Tensor):
        return (batch,), {}
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if isinstance(batch, tuple | list):  # A DataLoader collates tuples into lists.
        return tuple(batch), {}
    raise InputError(
        "A batch is a tensor, a tuple of positional arguments or a mapping of keyword arguments "
        f"for the model, not {type(batch).__name__}."
    )


def positional_names(method: Callable[..., Any]) -> list[str]:
    return [name for name, item in signature(method).parameters.items() if item.kind < item.VAR_POSITIONAL]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments as keywords. Those that go to `*args` are numbered."""
    return {names[i] if i < len(names) else f"input_{i}": arg for i, arg in enumerate(args)} | kwargs


def inputs_for(model: nn.Module, batch: Batch, dtype: torch.dtype | None = None) -> Inputs:
    """On the model's device, and without what it has no parameter for, such as a DataLoader's labels."""
    forward, device = unwrap(model).forward, device_of(model)
    parameters, names = signature(forward).parameters, positional_names(forward)
    kinds = {parameter.kind for parameter in parameters.values()}
    args, kwargs = arguments(batch)
    taken = args if Parameter.VAR_POSITIONAL in kinds else args[: len(names)]
    named = {key: item for key, item in kwargs.items() if key in parameters or Parameter.VAR_KEYWORD in kinds}
    if (args or kwargs) and not (taken or named):
        held = ", ".join(kwargs) or "positional arguments"
        raise InputError(f"The batch holds {held}, but the model takes {', '.join(parameters)}.")

    def move(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, dtype if tensor.is_floating_point() else None)

    return Inputs(map_tensors(move, by_name(names, taken, named)), len(taken))


def call(model: nn.Module, batch: Batch, dtype: torch.dtype | None = None) -> Any:
    return inputs_for(model, batch, dtype).run(model)


def check_iterable(batches: object) -> None:
    if isinstance(batches, Tensor | Mapping | str) or not hasattr(batches, "__iter__"):
        raise InputError(
            f"`batches` must be an iterable of batches, not a {type(batches).__name__}. "
            "To use a single batch, pass [batch]."
        )


class Reservoir(Generic[Item]):
    """An even sample of a stream of any length, because the start of sorted data is not typical."""

    def __init__(self, size: int, items: Iterable[Item] = (), rng: random.Random | None = None) -> None:
        self.items: list[Item] = []
        self.seen, self._size, self._rng = 0, size, rng or random.Random(0)
        for item in items:
            self.offer(item)

    def offer(self, item: Item) -> None:
        self.seen += 1
        if len(self.items) < self._size:
            self.items.append(item)
        elif (slot := self._rng.randrange(self.seen)) < self._size:
            self.items[slot] = item
