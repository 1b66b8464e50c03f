"""The calls of watched modules that are under way."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tidnorm._core.batches import by_name
from tidnorm._core.errors import InputError, MaskError
from tidnorm._core.tensors import named_tensors
from tidnorm.masks import names
from tidnorm.masks.checks import Checker
from tidnorm.masks.conventions import UNKNOWN, Argument, Mask, masks_in, tokens_in
from tidnorm.masks.layouts import per_token
from tidnorm.masks.passes import Passes, Use
from tidnorm.masks.scopes import Scope

MaskFunction = Callable[..., Tensor | Mapping[str, Tensor | None] | None]


def check_mask_function(mask: object) -> None:
    if not (mask is None or callable(mask)):
        raise InputError(
            f"mask must be a function from the model's arguments to its mask, not {type(mask).__name__}."
        )


class Call:
    """It lives from the module's pre-hook to its hook. Its arguments are read only if a norm asks."""

    def __init__(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any], parent: Any) -> None:
        self.scope, self.args, self.kwargs = scope, args, kwargs
        self.parent: Call | None = parent
        # The calls within this one that may have shown a mask. Compiled code can add to a chain unread.
        self.finished: tuple[Call, Any] | None = None
        self.unmasked: list[tuple[Any, torch.Size]] = []  # The norms within it that found none, so far.
        self.found: dict[Any, Any] = {}  # The norms of a call mostly share one mask.
        self.span = [0, 0]  # The numbers of the autograd nodes made meanwhile.
        self.thread: int | None = None
        self.uses: dict[Any, list[Use]] = {}  # Kept by the outermost call, by norm.
        self.checked: set[str] = set()  # Likewise.
        self._supplied: dict[str, Tensor | None] | None = None
        self._read: tuple[list[Argument], list[Mask]] | None = None

    def chain(self) -> list["Call"]:
        """This call and those around it, innermost first."""
        return [self] if self.parent is None else [self, *self.parent.chain()]

    def read(self) -> tuple[list[Argument], list[Mask]]:
        """The arguments that bring tokens, and the masks."""
        traced = torch.compiler.is_dynamo_compiling()  # A tensor kept from inside a checkpoint would escape.
        if not traced and self._read is not None:
            return self._read
        arguments = self._arguments()
        read = tokens_in(self.scope, arguments), masks_in(self.scope, arguments)
        if not traced:
            self._read = read
        return read

    def lent(self) -> list[Mask]:
        """The masks that finished calls took for their own tokens, each once."""
        found: list[Mask] = []
        link = self.finished
        while link is not None:
            inner, link = link
            attends_elsewhere = inner.scope.positional[:2] == ["query", "key"] and len(inner.read()[0]) > 1
            for mask in [] if attends_elsewhere else inner.read()[1]:
                if not [other for other in found if other.source.tensor is mask.source.tensor]:
                    own = [item for item in self.read()[0] if item.tensor is mask.source.tensor]
                    is_target = mask.is_target or bool(own and names.is_target(own[0].name))
                    found.append(mask._replace(is_target=is_target, library=False))
        return found

    def supplied(self, function: Any) -> dict[str, Tensor | None]:
        """What the user's function makes of these arguments, by glob."""
        if self._supplied is None:
            result = function(*self.args, **self.kwargs)
            self._supplied = dict(result) if isinstance(result, Mapping) else {"*": result}
            for mask in self._supplied.values():
                if mask is not None and (not isinstance(mask, Tensor) or mask.is_floating_point()):
                    found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
                    raise MaskError(
                        f"The mask function returned {found}. It must return a boolean tensor that is True "
                        "on real tokens, None if all are real, or a dict from name patterns to those."
                    )
        return self._supplied

    def tables(self, function: MaskFunction | None) -> dict[str, Tensor]:
        """Every 2-D mask that these arguments give, under a name that tells its side."""
        if function is not None:
            given = self.supplied(function).items()
            return {pattern: per_token(mask) != 0 for pattern, mask in given if mask is not None}
        return {
            f"{'decoder ' * mask.is_target}{mask.source.code} {index}": mask.real
            for index, mask in enumerate(self.read()[1])
            if mask.rank != UNKNOWN
            and (mask.source.tensor.dim() > 1 or mask.real.sum() == mask.source.tensor.sum())
        }

    def add_use(self, source: Any, use: Use) -> list[Use]:
        self.uses[source] = [*self.uses.get(source, []), use]
        return self.uses[source]

    def _arguments(self) -> list[Argument]:
        found = []
        for name, value in by_name(self.scope.positional, self.args, self.kwargs).items():
            if names.is_lengths(name):
                value = _as_lengths(value)
            for path, tensor in named_tensors(value, 1):
                key = path[0] if path else name
                code = name if not path else name + key if str(key)[0] == "." else f"{name}[{key!r}]"
                if not tensor.is_nested:
                    found.append(Argument(key.lstrip(".") if isinstance(key, str) else name, code, tensor))
        return found


def _as_lengths(value: Any) -> Any:
    """They may come as a list, an array or a column."""
    is_list = isinstance(value, list | tuple) and value and isinstance(value[0], int | np.integer)
    if is_list or isinstance(value, np.ndarray):
        value = torch.tensor(value)
    return value[:, 0] if isinstance(value, Tensor) and value.shape[1:] == (1,) else value


class Routing:
    """What the norms of one model share."""

    def __init__(self, function: MaskFunction | None) -> None:
        self.function, self.passes, self.checker = function, Passes(), Checker()
        self.top: Call | None = None  # The innermost call under way.
        self.sides: dict[str, bool] = {}  # By glob on the norms of an encoder-decoder: is it the decoder?

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"top": None}

    def begin(self, call: Call) -> None:
        self.top = call

    def end(self, call: Call) -> None:
        self.top, call.parent = call.parent, None  # A cycle would keep the arguments alive.
        if self.top is not None and self.top.scope.library is None and call.scope.shows_mask:
            self.top.finished = call, self.top.finished
