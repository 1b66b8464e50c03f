"""Looking into a model, and exchanging its modules."""

import inspect
import weakref
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from tidnorm._core.errors import InputError
from tidnorm._core.internals import compiled_module, table


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = compiled_module(model)
    return model if inner is None else unwrap(inner)


def device_of(model: nn.Module) -> torch.device:
    """That of the model's first parameter or buffer."""
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


def library_of(module: nn.Module) -> str | None:
    """The library that wrote this forward method, if it is one whose conventions are documented."""
    package = (getattr(inspect.unwrap(type(module).forward), "__module__", None) or "").partition(".")[0]
    return package if package in ("torch", "transformers") else None


def replace_modules(model: nn.Module, replacements: Mapping[str, nn.Module]) -> None:
    """Put each module in the place of the one of that name, under every name that it has."""
    new = {model.get_submodule(name): module for name, module in replacements.items()}
    for parent in list(model.modules()):
        children = table(parent, "modules")
        children.update({key: new[child] for key, child in children.items() if child in new})
    # In eval mode torch's encoder computes LayerNorm from a norm's weights, and never calls the norm.
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and _lacks_layer_norm(module):
            module.activation_relu_or_gelu = 0  # Only the check for the fused path reads it.
        elif isinstance(module, nn.TransformerEncoder) and any(map(_lacks_layer_norm, module.layers)):
            module.use_nested_tensor = module.enable_nested_tensor = False


def _lacks_layer_norm(layer: nn.Module) -> bool:
    return not all(isinstance(getattr(layer, name, None), nn.LayerNorm) for name in ("norm1", "norm2"))


class WeakModule:
    """From a hook to its model. Lets the model be freed, and follows it into a copy or a pickle."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = None if module is None else weakref.ref(module)

    def __call__(self) -> Any:
        """None for a part that has outlived its model."""
        return None if self._module is None else self._module()

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakModule, (self(),)


class Transient:
    """State that belongs to the running process. A copy or a pickle starts afresh."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()
