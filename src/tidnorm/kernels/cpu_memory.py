"""Numba's view of a tensor: an address and an element type.

Converting each tensor to an array would cost more than a small input's arithmetic. `kind` is a scalar of
the element type, with uint16 standing for bfloat16.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic, overload

FLOAT = np.float32(0)
BFLOAT = np.uint16(0)
FLAG = np.uint8(0)
INTEGER = np.int64(0)


def jit(function: Callable[..., Any], parallel: bool = False) -> Any:
    # No other fast-math flag: NaN has to stay detectable.
    options = {"fastmath": {"contract"}, "error_model": "numpy", "parallel": parallel}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder to cache in, as in a read-only container.
        return numba.njit(**options)(function)


@intrinsic
def pointer(_: Any, address: Any, kind: Any, offset: Any) -> Any:
    """A pointer to element `offset` of the elements like `kind` at `address`."""
    result = types.CPointer(kind)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.gep(builder.inttoptr(args[0], context.get_value_type(result)), [args[2]])

    return result(types.int64, kind, types.int64), generate


def widen(element: Any) -> Any:
    """The element as float32."""


def narrow(value: Any, kind: Any) -> Any:
    """The float32 value as an element like `kind`, rounded to nearest even."""


@overload(widen)
def _widen(element: Any) -> Any:
    def from_float32(element: Any) -> Any:
        return element

    def from_bfloat16(element: Any) -> Any:
        return np.uint32(np.uint32(element) << np.uint32(16)).view(np.float32)

    return from_float32 if element == types.float32 else from_bfloat16


@overload(narrow)
def _narrow(value: Any, kind: Any) -> Any:
    def to_float32(value: Any, kind: Any) -> Any:
        return value

    def to_bfloat16(value: Any, kind: Any) -> Any:
        bits = np.float32(value).view(np.uint32)
        rounded = np.uint32(bits + np.uint32(0x7FFF) + np.uint32((bits >> np.uint32(16)) & np.uint32(1)))
        return np.uint16(rounded >> np.uint32(16)) if value == value else np.uint16(0x7FC0)

    return to_float32 if kind == types.float32 else to_bfloat16
