"""Finds LayerNorm and RMSNorm by what a module computes, whatever its class or its parameters' names."""

import inspect
from dataclasses import dataclass
from itertools import permutations

import torch
from torch import Tensor, nn

from tidnorm._core.internals import with_tensors

_WIDTH_ATTRIBUTES = ("normalized_shape", "dim", "hidden_size", "d_model", "features")
_LAST_AXIS = 3  # A `dim` up to this names an axis, not a width.
_TOLERANCE = 2e-3  # Leaves room for an eps of up to 0.1 at the scale of the probe.


@dataclass(frozen=True, kw_only=True)
class TokenNorm:
    """A module that computes `(weight + weight_offset) * z + bias`, `z` being each token normalised."""

    width: int
    eps: float
    centred: bool  # LayerNorm subtracts each token's mean; RMSNorm does not.
    weight_name: str | None
    bias_name: str | None
    weight_offset: float = 0.0
    channels_first: bool = False  # It takes (N, C, ...), as in ConvNeXt.


def find_norms(model: nn.Module) -> dict[str, TokenNorm]:
    """Every per-token norm, by module name. Nothing in the model is changed or drawn."""
    found = ((name, recognise_any(module)) for name, module in model.named_modules())
    return {name: norm for name, norm in found if norm is not None}


def recognise_any(module: nn.Module) -> TokenNorm | None:
    """With the channels last, or first in an image or a sequence."""
    return recognise(module) or recognise(module, spatial=2) or recognise(module, spatial=1)


def recognise(module: nn.Module, spatial: int = 0) -> TokenNorm | None:
    """Run a stand-in for `module` on random tokens and weights, and compare it with the formula.

    `spatial` is the number of axes after the channels.
    """
    width = _width(module)
    if width is None or len(inspect.signature(module.forward).parameters) != 1:
        return None
    generator = torch.Generator().manual_seed(0)
    x = _random(generator, 2, 3, width) * 10 * torch.arange(1.0, 4.0, device="cpu")[:, None] + 7
    values = {name: _random(generator, width) for name, _ in module.named_parameters()}
    y = _run(module, values, x, spatial)
    if y is None:
        return None
    for weight_name, bias_name, *_ in permutations([*values, *[None] * (2 - len(values))]):
        if weight_name is None and bias_name is not None:
            continue
        weight = values[weight_name] if weight_name else 1.0
        bias = values[bias_name] if bias_name else 0.0
        for centred in (True, False):
            for offset in (0.0, 1.0) if weight_name else (0.0,):
                if _is_normalised((y - bias), weight + offset, x, centred):
                    return TokenNorm(
                        width=width,
                        eps=_eps(module, width, weight_name, bias_name, offset, spatial),
                        centred=centred,
                        weight_name=weight_name,
                        bias_name=bias_name,
                        weight_offset=offset,
                        channels_first=spatial > 0,
                    )
    return None


def _width(module: nn.Module) -> int | None:
    """The width of a leaf module with at most two parameters, both vectors."""
    if next(module.children(), None) is not None:
        return None
    parameters = list(module.parameters())
    if len(parameters) > 2 or any(nn.parameter.is_lazy(parameter) for parameter in parameters):
        return None
    shapes = {tuple(parameter.shape) for parameter in parameters}
    if not shapes:
        sizes = (getattr(module, name, None) for name in _WIDTH_ATTRIBUTES)
        size = next((size for size in sizes if isinstance(size, int | tuple | list)), ())
        if isinstance(size, int) and size <= _LAST_AXIS:
            return None
        shapes = {(size,) if isinstance(size, int) else tuple(size)}
    shape = shapes.pop()
    return shape[0] if not shapes and len(shape) == 1 and shape[0] > 1 else None


def _random(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _run(module: nn.Module, values: dict[str, Tensor], x: Tensor, spatial: int) -> Tensor | None:
    """The module's output with other weights, past its hooks. None if it does not map `x` to its like."""
    device = next((p.device for p in module.parameters() if not p.is_meta), x.device)
    given = x if not spatial else x.mT if spatial == 1 else x.movedim(-1, 0)[None]
    try:
        stand_in = with_tensors(module, {name: value.to(device) for name, value in values.items()})
        stand_in.training = False
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            y = type(module).forward(stand_in, given.to(device, copy=True))
    except Exception:  # Any module at all may be asked, and most take other inputs.
        return None
    if not (isinstance(y, Tensor) and y.shape == given.shape):
        return None
    return (y.movedim(1, -1) if spatial else y).reshape(x.shape).to(x)


def _is_normalised(y: Tensor, gain: Tensor | float, x: Tensor, centred: bool) -> bool:
    if centred:
        x = x - x.mean(-1, keepdim=True)
    squares = x.square().sum(-1, keepdim=True)
    # Hand-written norms often divide by `x.std()`, which has Bessel's correction.
    return any(
        torch.allclose(y, gain * x * (squares / count).rsqrt(), rtol=_TOLERANCE, atol=_TOLERANCE)
        for count in (x.shape[-1], x.shape[-1] - 1)
    )


def _eps(
    module: nn.Module, width: int, weight: str | None, bias: str | None, offset: float, spatial: int
) -> float:
    """On a token far smaller than the root of eps, the output is `x / sqrt(eps)`."""
    x = torch.zeros(1, 1, width, dtype=torch.float32, device="cpu")
    x[..., 0], x[..., 1] = 1e-10, -1e-10
    fills = {weight: 1.0 - offset, bias: 0.0}
    y = _run(module, {name: x.new_full((width,), fill) for name, fill in fills.items() if name}, x, spatial)
    slope = 0.0 if y is None else y[0, 0, 0].item() / 1e-10
    return float(f"{slope**-2:.4g}") if slope > 0 else 0.0
