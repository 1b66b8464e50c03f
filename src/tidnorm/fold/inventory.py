"""What a model consists of, listed once for many traces, and whether that list still holds."""

import threading
from enum import Enum
from operator import is_
from typing import Any

from torch import nn

from tidnorm._core.internals import table
from tidnorm._core.tensors import PLAIN

# Other threads may call a model while it is traced, but only one may change it to watch it, or list it.
watching = threading.RLock()


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = dict(model.named_modules())
        self.parameters = dict(model.named_parameters())
        self.names = {id(parameter): name for name, parameter in self.parameters.items()}
        self._tables = list(
            {id(own): own for part in self.modules.values() for own in _tables(part)}.values()
        )
        self._sizes = list(map(len, self._tables))
        entries = [(own, key, value) for own in self._tables for key, value in own.copy().items()]
        self._owners, self._keys, self._values = zip(*[e for e in entries if _is_setting(e[2])], strict=True)

    def is_current(self) -> bool:
        """Whether no layer, parameter or setting was replaced. Every call asks, so the loops run in C."""
        now = map(dict.get, self._owners, self._keys)
        return all(map(is_, now, self._values)) and list(map(len, self._tables)) == self._sizes


def _tables(module: nn.Module) -> list[dict[Any, Any]]:
    """The dicts of a module's attributes, children and parameters, and of an object such as a config."""
    if type(module) in (nn.Linear, nn.Embedding):  # Many, and with nothing to set.
        return [table(module, "parameters")]
    held = [item for item in list(vars(module).values()) if not _is_setting(item)]
    inner = [item if isinstance(item, dict) else getattr(item, "__dict__", None) for item in held]
    return [vars(module), *(own for own in inner if own and isinstance(own, dict))]


def _is_setting(value: object) -> bool:
    if isinstance(value, list | tuple):  # One that holds tensors is what a call left behind.
        return bool(value) and all(isinstance(item, PLAIN) for item in value)
    return callable(value) or isinstance(value, (nn.Parameter, Enum, *PLAIN))
