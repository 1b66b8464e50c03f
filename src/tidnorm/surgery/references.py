"""A reference from a hook to its own model."""

import weakref
from typing import Any

from torch import nn


class WeakModule:
    """Lets the model be freed as soon as it is dropped, and follows it into a copy or a pickle."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = None if module is None else weakref.ref(module)

    def __call__(self) -> Any:
        """None for a part that has outlived its model."""
        return None if self._module is None else self._module()

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakModule, (self(),)
