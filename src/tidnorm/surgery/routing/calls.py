"""The modules around the norms, and what they were called with."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm.surgery.references import WeakModule
from tidnorm.surgery.routing import names

# An argument's position or keyword, and then its key or index if it sits in a batch of several tensors.
Path = tuple[Any, ...]

_LARGEST_BATCH_STRUCTURE = 32
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Scope:
    """A module whose calls are watched, because its arguments may hold a mask."""

    def __init__(self, name: str, module: nn.Module) -> None:
        parameters = inspect.signature(type(module).forward).parameters
        self.name, self.is_root = name, not name
        self.module = WeakModule(module)
        self.label = name or type(module).__name__
        # The blocks of one stack take the same mask.
        self.family = ".".join(part for part in name.split(".") if not part.isdigit())
        self.positional = [key for key, parameter in parameters.items() if parameter.kind in _POSITIONAL][1:]
        self.library = _library(module)
        self.masks = [key for key in parameters if self.may_be_mask(key)]
        self.needs_mask = any(parameters[key].default is inspect.Parameter.empty for key in self.masks)
        self.padding_index: int | None = module.padding_idx if isinstance(module, nn.Embedding) else None
        self.holds_norms = True
        self.takes_lengths = any(names.is_lengths(key) for key in parameters)
        self.always_matters = bool(self.masks) or self.takes_lengths or self.padding_index is not None

    def may_be_mask(self, name: str) -> bool:
        if self.library == "transformers":
            return name.endswith("attention_mask") and not name.startswith(("global", "cross", "pixel"))
        return name.endswith("padding_mask") if self.library == "torch" else names.is_mask(name)

    def name_of(self, path: Path) -> str:
        if isinstance(path[-1], str):
            return path[-1]
        return self.positional[path[0]] if len(path) == 1 and path[0] < len(self.positional) else ""

    def describe(self, path: Path) -> str:
        return f"{self.name_of(path) or 'argument ' + '.'.join(map(str, path))} of {self.label}"


def _library(module: nn.Module) -> str | None:
    """The library that wrote this forward method, if it is one that documents what its masks mean."""
    forward = inspect.unwrap(type(module).forward)
    package = (getattr(forward, "__module__", None) or "").partition(".")[0]
    return package if package in ("torch", "transformers") else None


def find_scopes(model: nn.Module, norms: Iterable[nn.Module]) -> dict[nn.Module, Scope]:
    """The modules to watch: those that hold a norm, and those that may see a mask which no other does."""
    routed, scopes = set(norms), {}

    def visit(name: str, module: nn.Module, outer: Scope | None, repeated: bool) -> None:
        if module in routed or module in scopes:
            return
        if type(module).forward is not nn.Module.forward:
            scope = Scope(name, module)
            scope.holds_norms = not routed.isdisjoint(module.modules())
            if outer is not None and outer.library == scope.library == "transformers":
                # There a block's mask is always derived from its stack's.
                watched = scope.holds_norms and bool(scope.masks) and not repeated
            else:
                watched = scope.holds_norms or bool(scope.masks) or scope.padding_index is not None
            if outer is not None and outer.library == "transformers" and scope.library == "torch":
                watched = watched and bool(scope.masks)
            elif outer is not None and outer.library == "torch" and outer.masks:
                watched = watched and scope.holds_norms
            if watched:
                scopes[module] = outer = scope
                repeated = False
        repeated = repeated or isinstance(module, nn.ModuleList | nn.Sequential)
        for key, child in module.named_children():
            visit(f"{name}.{key}" if name else key, child, outer, repeated)

    visit("", model, None, False)
    return scopes


class Call:
    """One call of a scope. It lives from the module's pre-hook to its hook."""

    def __init__(
        self, scope: Scope, module: nn.Module, arguments: "Arguments", parent: "Call | None"
    ) -> None:
        self.scope, self.module, self.arguments, self.parent = scope, module, arguments, parent
        self.tensors = arguments.tensors()
        self.own_form = form_of(self.tensors)
        self.form: str = self.own_form if parent is None else f"{parent.form}/{self.own_form}"
        self.finished: dict[str, Call] = {}  # The last call of each family inside this one.
        self.supplied: dict[str, Tensor | None] | None = None
        self.extra_form = ""  # That of the supplied masks.
        self.memo: dict[Any, Any] = {}
        self.span = [0, 0]  # The numbers of the autograd nodes made meanwhile.
        self.spans: list[list[int]] = [self.span] if parent is None else [self.span, *parent.spans]
        self.thread: int | None = None
        self.uses: dict[str, list[Any]] = {}  # Kept by the outermost call, by norm.
        self.unmasked: list[tuple[Any, torch.Size]] = []
        self.rehearsed = False

    def take_supplied(self, masks: dict[str, Tensor | None]) -> None:
        self.supplied, self.extra_form = masks, form_of(masks)

    def take_finished(self, inner: "Call") -> None:
        if inner.scope.always_matters or any(tensor.dtype == torch.bool for tensor in inner.tensors.values()):
            self.finished[inner.scope.family] = Call(inner.scope, inner.module, inner.arguments, None)

    def close(self) -> None:
        """Break the cycles through which the arguments would wait for the garbage collector."""
        self.memo.clear()
        for inner in list(self.finished.values()):
            inner.memo.clear()

    def chain(self) -> list["Call"]:
        """This call and those around it, innermost first."""
        return [self] if self.parent is None else [self, *self.parent.chain()]

    def tokens(self) -> list[Path]:
        """The arguments that may bring tokens."""
        if self.scope.padding_index is not None:
            return list(self.tensors)
        return [
            path
            for path, tensor in self.tensors.items()
            if tensor.dim() >= 2
            and tensor.dtype != torch.bool
            and not names.is_annotation(self.scope.name_of(path))
        ]


def form_of(tensors: Mapping[Any, Tensor | None]) -> str:
    """All that a route may depend on: which tensors there are, and which of their axes only broadcast."""
    parts = []
    for path, tensor in tensors.items():
        if tensor is not None:
            axes = "".join(["1" if size < 2 else "n" for size in tensor.shape])
            parts.append(f"{path}{axes}{'f' if tensor.is_floating_point() else 'i'}")
        else:
            parts.append(f"{path}")
    return "".join(parts)


class Arguments:
    """A call's arguments by path, so that single tensors can be found and exchanged."""

    def __init__(self, values: dict[Path, Any], structures: dict[Any, type]) -> None:
        self.values, self.structures = values, structures

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        values: dict[Path, Any] = {}
        structures = {}
        for slot, value in [*enumerate(args), *kwargs.items()]:
            items = None if value is None or isinstance(value, Tensor) else _items(value)
            if items:
                structures[slot] = type(value)
                for key, item in items:
                    values[slot, key] = item
            else:
                values[(slot,)] = value
        return Arguments(values, structures)

    def tensors(self) -> dict[Path, Tensor]:
        return {path: value for path, value in self.values.items() if isinstance(value, Tensor)}

    def build(self, changes: Mapping[Path, Any]) -> tuple[list[Any], dict[str, Any]]:
        slots: dict[Any, Any] = {}
        for path, value in {**self.values, **changes}.items():
            if len(path) == 1:
                slots[path[0]] = value
            else:
                slots.setdefault(path[0], {})[path[1]] = value
        for slot, kind in self.structures.items():
            items = slots[slot]
            if kind in (tuple, list):
                slots[slot] = kind(items.values())
            else:
                keyed = issubclass(kind, Mapping)
                slots[slot] = kind(items) if keyed else kind(**items)
        args = [value for slot, value in slots.items() if isinstance(slot, int)]
        return args, {slot: value for slot, value in slots.items() if isinstance(slot, str)}


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if type(value) in (tuple, list):
        return list(enumerate(value)) if len(value) <= _LARGEST_BATCH_STRUCTURE else None
    if hasattr(value, "__dataclass_fields__"):
        items = [(key, getattr(value, key, None)) for key in value.__dataclass_fields__]
        return items if any(isinstance(item, Tensor) for _, item in items) else None
    return None
