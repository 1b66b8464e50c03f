"""Dynamic Tanh (Zhu et al., arXiv 2503.10622)."""

from typing import Any

import torch
from torch import Tensor, nn

from tidnorm.layers.base import Norm


class DynamicTanh(Norm):
    """`weight * tanh(alpha * x) + bias`, with one learned `alpha`. It has no statistics and does not fold."""

    def __init__(self, num_features: int, alpha: float = 0.5, **layout: Any) -> None:
        super().__init__(num_features, **layout)
        self.initial_alpha = float(alpha)
        start = torch.full((1,), self.initial_alpha, device=layout.get("device"), dtype=layout.get("dtype"))
        self.alpha = nn.Parameter(start)

    def options(self) -> dict[str, Any]:
        return {"alpha": self.initial_alpha} | super().options()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.constant_(self.alpha, self.initial_alpha)

    def _normalize(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:
            # NaN in padding would reach the parameters' gradients.
            x = torch.where(mask[..., None] | x.isfinite(), x, 0)
        y, gain = torch.tanh(self.alpha * x), self.gain()
        if gain is not None:
            y = y * gain
        return (y if self.bias is None else y + self.bias).to(x.dtype)
