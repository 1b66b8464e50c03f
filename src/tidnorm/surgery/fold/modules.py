"""What stands where a norm stood."""

import threading

import torch
from torch import Tensor, nn

from tidnorm.errors import TidnormError


class _Calls(threading.local):
    def __init__(self) -> None:
        self.checked = False


# Whether this thread is inside a call that `guard` vouches for.
calls = _Calls()


class StandIn(nn.Module):
    def __init__(self, name: str, channels_first: bool) -> None:
        super().__init__()
        self.name = name
        self.channels_first = channels_first
        # Models read `norm.weight.dtype`.
        self.register_buffer("weight", torch.empty(0), persistent=False)


class ScaleShift(StandIn):
    """The multiply-add that stays where nothing can absorb a norm."""

    def __init__(self, name: str, channels_first: bool, width: int) -> None:
        super().__init__(name, channels_first)
        self.scale = nn.Parameter(torch.ones(width))
        self.shift = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        scale, shift = self.scale, self.shift
        if self.channels_first:
            shape = [-1] + [1] * (x.ndim - 2)
            scale, shift = scale.view(shape), shift.view(shape)
        return torch.addcmul(shift, x, scale)

    def extra_repr(self) -> str:
        return str(len(self.scale))


class Absorbed(StandIn, nn.Identity):
    """A norm that now lives in the weights around it.

    If it went into the maps that follow (`onward`), what passes here is not the norm's output.
    """

    def __init__(self, name: str, channels_first: bool, onward: bool) -> None:
        super().__init__(name, channels_first)
        self.onward = onward

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.onward and not calls.checked and isinstance(x, Tensor):
            raise TidnormError(
                f"{self.name} is folded into the weights after it, so this part of the folded model does not "
                "compute true hidden states on its own. Call the whole model, or fold this part by itself."
            )
        return x
