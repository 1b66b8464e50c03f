"""A reference from a hook to its own model."""

import weakref
from typing import Any

from torch import nn


class WeakModule:
    """Lets the model be freed as soon as it is dropped, and follows it into a copy or a pickle."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self) -> Any:
        return self._module()

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakModule, (self(),)
