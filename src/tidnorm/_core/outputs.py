"""Picking from what a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tidnorm._core.errors import InputError
from tidnorm._core.tensors import tensors_in, widened


def field(output: Any, name: str) -> Tensor | None:
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return value if isinstance(value, Tensor) else None


def main_output(output: Any, way_out: str) -> Tensor:
    """The logits, else the first floating-point tensor that is no scalar, else a scalar."""
    if (logits := field(output, "logits")) is not None:
        return logits
    if not (tensors := [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]):
        kind = type(output).__name__
        raise InputError(f"The model returned a {kind} with no floating-point tensor in it. {way_out}")
    return next((tensor for tensor in tensors if tensor.ndim), tensors[0])


def returned_loss(output: Any) -> Tensor | None:
    """The field of that name, or in an output without names its first scalar."""
    if (loss := field(output, "loss")) is not None or isinstance(output, Mapping):
        return loss
    return next(
        (tensor for tensor in tensors_in(output) if tensor.is_floating_point() and not tensor.ndim), None
    )


def centred(logits: Tensor) -> Tensor:
    """Logits mean the same after any shift, though a lone one does not."""
    logits = widened(logits)
    return logits - logits.mean(-1, keepdim=True) if logits.shape[-1] > 1 else logits
