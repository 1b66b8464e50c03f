"""The recipe of a model: plain data that says how to give a fresh instance its structure."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import nn

from tidnorm import __version__
from tidnorm._core.errors import InputError
from tidnorm._core.huggingface import configs

FORMAT_VERSION = 1
RECIPE = "tidnorm.json"


class Record(ABC):
    """What a verb leaves on a module that it changed. Each goes into one section of the recipe."""

    section: ClassVar[str]

    @abstractmethod
    def describe(self, module: nn.Module) -> dict[str, Any]: ...

    def attach(self, module: nn.Module) -> None:
        vars(module)[f"_tidnorm_{self.section}"] = self

    @classmethod
    def all_in(cls, model: nn.Module, section: str = "") -> dict[str, Self]:
        """By the name of their module."""
        key = f"_tidnorm_{section or cls.section}"
        return {name: vars(module)[key] for name, module in model.named_modules() if key in vars(module)}


def recipe_text(model: nn.Module, metadata: Mapping[str, Any]) -> str:
    def section(name: str) -> dict[str, Any]:
        records = Record.all_in(model, name)
        return {key: record.describe(model.get_submodule(key)) for key, record in records.items()}

    recipe = {
        "version": FORMAT_VERSION,
        "written_by": f"tidnorm {__version__}",
        "architecture": {"class": type(model).__name__, **configs.describe(model)},
        "norms": [{"name": name, **entry} for name, entry in section("norms").items()],
        "folding": section("folding"),
        "tensors": {"aliases": aliases_in(model), "buffer_dtypes": _unsaved_dtypes(model)},
        "metadata": dict(metadata),
    }
    try:
        return json.dumps(recipe, indent=1) + "\n"
    except TypeError as error:
        raise InputError(f"The metadata must be plain data that JSON can hold: {error}.") from error


def aliases_in(model: nn.Module) -> dict[str, str]:
    """For each later name of a tensor in the state dict, its first."""
    state, names = model.state_dict(keep_vars=True), dict[int, str]()
    return {
        name: first for name, item in state.items() if (first := names.setdefault(id(item), name)) != name
    }


def _unsaved_dtypes(model: nn.Module) -> dict[str, str]:
    """The model rebuilds these buffers itself, but a cast may have rounded them."""
    state = model.state_dict()
    unsaved = {name: b for name, b in model.named_buffers() if name not in state and b.is_floating_point()}
    return {name: dtype_name(buffer.dtype) for name, buffer in unsaved.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
