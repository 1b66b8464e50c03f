"""What every tidnorm norm has: the affine parameters, the mask and the channel layout."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tidnorm._core.errors import InputError, MaskError
from tidnorm._core.internals import table
from tidnorm.layers.nested import on_tokens


class Norm(nn.Module):
    """Base class. Call it as `layer(x, mask=None)`: `x` is (..., C), and `mask` is True on real tokens.

    Args:
        num_features: C.
        affine: Learn a weight and a bias per channel.
        bias: With False, learn the weight only.
        channels_first: Take `x` as (N, C) or (N, C, ...), as stock batch norms do.
        weight_offset: The gain is `weight + weight_offset`, for models that store it as an offset from 1.

    Subclasses define `_normalize`, on input with channels last. Their floating buffers stay in at least
    float32 when the model is cast.
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        num_features: int,
        *,
        affine: bool = True,
        bias: bool = True,
        channels_first: bool = False,
        weight_offset: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.name = type(self).__name__
        self._require(num_features >= 1, "num_features", num_features, "at least 1")
        self.num_features = num_features
        self.channels_first = channels_first
        self.weight_offset = float(weight_offset)
        self.mask_source: Any = None  # A `masks.MaskSource`, in a converted model.
        zeros = torch.zeros(num_features, device=device, dtype=dtype)
        self.register_parameter("weight", nn.Parameter(zeros + (1 - weight_offset)) if affine else None)
        self.register_parameter("bias", nn.Parameter(zeros) if affine and bias else None)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if x.is_nested:
            return on_tokens(self, x, mask)
        if (
            x.dim() < 1 + self.channels_first
            or x.shape[1 if self.channels_first else -1] != self.num_features
        ):
            raise InputError(
                f"{self.name} has {self.num_features} channels but got input {tuple(x.shape)}. "
                f"The channels must be its {'second' if self.channels_first else 'last'} dimension."
            )
        tokens = x.movedim(1, -1) if self.channels_first else x
        y = self._normalize(tokens, self.resolve_mask(tokens, mask) if self.training else None)
        if self.training and self.mask_source is not None and not torch.compiler.is_compiling():
            self.mask_source.watch(y)
        if not self.channels_first:
            return y
        y = y.movedim(-1, 1)
        return y.contiguous() if x.is_contiguous() else y

    def _normalize(self, x: Tensor, mask: Tensor | None) -> Tensor:
        raise NotImplementedError

    def resolve_mask(self, x: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """The mask that a training call on `x`, channels last, would use."""
        if mask is None and self.mask_source is not None:
            mask = self.mask_source(x)
        if mask is None:
            return None
        if mask.dtype != torch.bool:
            raise MaskError(
                f"{self.name} got a {mask.dtype} mask, which could mark either real tokens or padding. "
                "Pass a boolean mask that is True on real tokens, such as attention_mask.bool()."
            )
        if mask.shape != x.shape[:-1]:
            raise MaskError(
                f"{self.name} got input {tuple(x.shape)} but the mask is {tuple(mask.shape)}. "
                f"Pass one flag per token: {tuple(x.shape[:-1])}."
            )
        return (mask if mask.device == x.device else mask.to(x.device)).contiguous()

    def gain(self) -> Tensor | None:
        """The weight with its offset."""
        weight = self.weight
        if weight is None or not self.weight_offset:
            return weight
        return weight.to(torch.promote_types(weight.dtype, torch.float32)) + self.weight_offset

    def scale_shift(self) -> tuple[Tensor, Tensor] | None:
        """The `a` and `b` with which eval mode is `a * x + b`, or None if it is no such map."""
        return None

    def options(self) -> dict[str, Any]:
        """The constructor's keywords that rebuild this layer, as plain data."""
        return {
            "affine": self.weight is not None,
            "bias": self.bias is not None,
            "channels_first": self.channels_first,
            "weight_offset": self.weight_offset,
        }

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 1 - self.weight_offset)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        usual = {"affine": True, "bias": True, "channels_first": False, "weight_offset": 0.0, "sync": None}
        shown = (f"{key}={value}" for key, value in self.options().items() if usual.get(key, ...) != value)
        return ", ".join([str(self.num_features), *shown])

    def _require(self, holds: bool, option: str, value: object, expected: str) -> None:
        if not holds:
            raise InputError(f"{self.name}: {option} must be {expected}, not {value!r}.")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = table(self, "buffers")
        before = dict(buffers)
        super()._apply(fn, recurse)
        for key, old in before.items():
            new = buffers[key]
            if old is None or new is None or new.dtype == old.dtype:
                continue
            # A running mean in 16 bits stalls, and `Module.type` would cast the counters too.
            if not (old.is_floating_point() and new.dtype in (torch.float32, torch.float64)):
                buffers[key] = old.to(new.device)
        return self
