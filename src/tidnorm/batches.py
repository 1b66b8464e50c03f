"""A batch is a tensor, a tuple of positional arguments or a mapping of keyword arguments for a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tidnorm.errors import InputError

Batch = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]


def arguments(batch: Batch, device: torch.device | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split a batch into positional and keyword arguments, with its tensors on `device`."""
    call: tuple[tuple[Any, ...], dict[str, Any]]
    if isinstance(batch, Tensor):
        call = (batch,), {}
    elif isinstance(batch, Mapping):
        call = (), dict(batch)
    elif isinstance(batch, tuple | list):  # A DataLoader collates tuples into lists.
        call = tuple(batch), {}
    else:
        raise InputError(
            "A batch is a tensor, a tuple of positional arguments or a mapping of keyword arguments "
            f"for the model, not {type(batch).__name__}."
        )
    return call if device is None else tree_map_only(Tensor, lambda tensor: tensor.to(device), call)


def accepted(
    forward: Mapping[str, Parameter], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for which `forward` has parameters, which a DataLoader's labels may not be."""
    kinds = [parameter.kind for parameter in forward.values()]
    room = (
        len(args)
        if Parameter.VAR_POSITIONAL in kinds
        else sum(kind < Parameter.VAR_POSITIONAL for kind in kinds)
    )
    named = {key: value for key, value in kwargs.items() if key in forward or Parameter.VAR_KEYWORD in kinds}
    if (args or kwargs) and not (args[:room] or named):
        held = ", ".join(kwargs) or "positional arguments"
        raise InputError(f"The batch holds {held}, but the model takes {', '.join(forward)}.")
    return args[:room], named


def check_iterable(batches: object) -> None:
    if isinstance(batches, Tensor | Mapping | str) or not hasattr(batches, "__iter__"):
        raise InputError(
            f"`batches` must be an iterable of batches, not a {type(batches).__name__}. "
            "To use a single batch, pass [batch]."
        )


def device_of(model: nn.Module) -> torch.device | None:
    """The device of the model's first parameter or buffer."""
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), None)


def call(model: nn.Module, batch: Batch) -> Any:
    """Run the model on one batch, moved to its device."""
    args, kwargs = arguments(batch, device_of(model))
    return model(*args, **kwargs)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, then give every submodule its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training
