"""What stands where a norm stood."""

import threading
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from tidnorm._core.errors import TidnormError
from tidnorm._core.internals import has_hooks


class _Calls(threading.local):
    def __init__(self) -> None:
        self.checked = False


# Whether this thread is inside a call that `guard` vouches for.
calls = _Calls()


@dataclass(frozen=True)
class Layout:
    """How the norm took and returned its tensor."""

    channels_first: bool
    contiguous: bool  # Its output was, whatever its input, and the model may count on that in a `view`.


class StandIn(nn.Module):
    weight: Tensor
    bounds: Tensor  # The lowest and the highest value of each channel, if the norm had a clamp.

    def __init__(self, name: str, layout: Layout) -> None:
        super().__init__()
        self.name = name
        self.layout = layout
        # Models read `norm.weight.dtype`.
        self.register_buffer("weight", torch.empty(0), persistent=False)
        self.clamps = False

    def clamped_to(self, bounds: Tensor | None) -> Self:
        if bounds is not None:
            self.register_buffer("bounds", bounds.to(self.weight))
            self.clamps = True
        return self

    def _per_channel(self, vector: Tensor, x: Tensor) -> Tensor:
        return vector.view(-1, *[1] * (x.ndim - 2)) if self.layout.channels_first else vector

    def _clamp(self, x: Tensor) -> Tensor:
        low, high = self.bounds.to(x.dtype).unbind()
        return x.clamp(self._per_channel(low, x), self._per_channel(high, x))


class ScaleShift(StandIn):
    """The multiply-add that stays where nothing can absorb a norm."""

    def __init__(self, name: str, layout: Layout, width: int) -> None:
        super().__init__(name, layout)
        self.scale = nn.Parameter(torch.ones(width))
        self.shift = nn.Parameter(torch.zeros(width))

    def set(self, scale: Tensor, shift: Tensor) -> Self:
        self.scale.data.copy_(scale)
        self.shift.data.copy_(shift)
        return self

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self._clamp(x) if self.clamps else x
        scale, shift = self._per_channel(self.scale, x), self._per_channel(self.shift, x)
        y = x * scale + shift if x.is_nested else torch.addcmul(shift, x, scale)
        return y.contiguous() if self.layout.contiguous else y

    def extra_repr(self) -> str:
        return str(len(self.scale))


class Absorbed(StandIn, nn.Identity):
    """A norm that now lives in the weights around it.

    If it went into the maps that follow (`onward`), what passes here is not the norm's output.
    """

    def __init__(self, name: str, layout: Layout, onward: bool) -> None:
        super().__init__(name, layout)
        self.onward = onward

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        # In a small model, the time that `nn.Module` takes to dispatch would show.
        if has_hooks(self):
            return super().__call__(*args, **kwargs)
        return self.forward(*args, **kwargs)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.onward and not calls.checked and isinstance(x, Tensor):
            raise TidnormError(
                f"{self.name} is folded into the weights after it, so this part of the folded model does not "
                "compute true hidden states on its own. Call the whole model, or fold this part by itself."
            )
        x = self._clamp(x) if self.clamps else x
        return x.contiguous() if self.layout.contiguous else x
