"""What stands in for a norm while the student trains, and the frozen batch norm that it becomes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tidnorm._core.errors import MaskMisfitError
from tidnorm.layers import MaskedBatchNorm, Norm
from tidnorm.layers.recognise import TokenNorm

_SMALLEST_EPS = 1e-12


class ChannelAffine(Norm):
    """`weight * clamp(scale * x + shift) + bias`. The weight and the bias stay the teacher's.

    The scale and shift take the place of the token's own statistics, so they have the same size in every
    model, and one learning rate serves. While it is `kept`, it computes the teacher's norm.
    """

    teacher_gain: Tensor
    teacher_bias: Tensor
    error_weights: Tensor

    def __init__(self, module: nn.Module, norm: TokenNorm, device: torch.device | None) -> None:
        super().__init__(norm.width, affine=False, channels_first=norm.channels_first)
        self.norm, self.kept = norm, False
        self.refitted = True  # Whether the layers that write to its input are.
        zeros = torch.zeros(norm.width, device=device)
        weight = getattr(module, norm.weight_name) + norm.weight_offset if norm.weight_name else zeros + 1
        bias = getattr(module, norm.bias_name) if norm.bias_name else zeros
        self.register_buffer("teacher_gain", weight.detach().clone())
        self.register_buffer("teacher_bias", bias.detach().clone())
        self.register_buffer("error_weights", zeros + 1)
        self.log_scale = nn.Parameter(zeros.clone())
        self.shift = nn.Parameter(zeros.clone())
        self.bounds: tuple[Tensor, Tensor] | None = None  # Before the weight.
        self.on_input: Callable[[Tensor, Tensor | None], None] | None = None
        self.observer: Callable[[Tensor, Tensor, Tensor | None], None] | None = None
        vars(self)["weight"] = self.teacher_gain  # Some models read its dtype.

    def resolve_mask(self, x: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """It takes no statistics, so it may be shared, and may count rows that no mask fits."""
        try:
            return self.mask_source.find(x).real
        except MaskMisfitError:
            return None

    def _normalize(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.on_input is not None:
            self.on_input(x, mask)
        gain, bias = self.teacher_gain, self.teacher_bias
        if self.kept:
            y = torch.addcmul(bias, self.standardised(x)[0], gain)
        else:
            y = torch.addcmul(bias + gain * self.shift, x, gain * self.log_scale.exp())
        if self.bounds is not None and not self.kept:
            # The gradient passes as if there were no clamp, so a value that is held still learns.
            y.detach().clamp_(*torch.addcmul(bias, torch.stack(self.bounds), gain).aminmax(dim=0))
        if self.observer is not None:
            self.observer(x, y, mask)
        return y

    @property
    def standard_weights(self) -> Tensor:
        """`error_weights`, for errors before the teacher's weight."""
        return self.error_weights * self.teacher_gain.square()

    def standardised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What the teacher's norm makes of `x` before its weight and bias, and what it divides by."""
        x = x.float()
        if self.norm.centred:
            x = x - x.mean(-1, keepdim=True)
        deviation = (x.square().mean(-1, keepdim=True) + max(self.norm.eps, _SMALLEST_EPS)).sqrt()
        return x / deviation, deviation

    @torch.no_grad()
    def copy_into(self, layer: MaskedBatchNorm) -> None:
        """Make `layer`, which has the teacher's weight and bias, compute this map in either mode."""
        deviation = (-self.log_scale).exp()
        layer.eps = min(layer.eps, float(deviation.min()) ** 2 / 2)
        layer.running_var.copy_(deviation.square() - layer.eps)
        layer.running_mean.copy_(-self.shift * deviation)
        if self.bounds is not None:
            layer.bounds.copy_((torch.stack(self.bounds) - self.shift) * deviation)
        layer.num_batches_tracked.fill_(1)
        layer.freeze()
