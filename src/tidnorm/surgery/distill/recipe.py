"""The constants of the method. They are the same for every model."""

from dataclasses import dataclass

from torch import nn

from tidnorm.surgery.distill.linear import is_linear, matrix, untied_modules

_WEIGHT_STEPS = 2.3e10  # Steps times weights: about the same work for any model between the limits.
_FEWEST_STEPS, _MOST_STEPS = 550, 2200
_MOST_EPOCHS = 10
_STEPS_ON_LITTLE_DATA = 100


@dataclass(frozen=True, kw_only=True)
class Recipe:
    step_tokens: int = 1024
    odd_every: int = 12  # One odd batch follows this many of the user's.

    calibration_tokens: int = 16_000
    ridge: float = 0.3  # Relative to the median variance of a layer's inputs.
    gate_spread: float = 0.12  # A norm whose gain varies more between tokens is tried with gates.

    hidden_weight: float = 0.3
    output_weight: float = 0.3
    kl_weight: float = 3.0

    rate: float = 2e-3  # The largest step of a matrix, relative to its norm.
    affine_rate: float = 1e-3
    momentum: float = 0.9
    warmup: float = 0.05
    input_damping: float = 0.1  # Relative to the mean eigenvalue.
    output_damping: float = 0.3


def default_steps(model: nn.Module) -> int:
    weights = sum(matrix(layer).numel() for layer in untied_modules(model).values() if is_linear(layer))
    return int(min(max(_WEIGHT_STEPS / max(weights, 1), _FEWEST_STEPS), _MOST_STEPS))


def steps_for_data(steps: int, steps_per_epoch: float) -> int:
    """Going over the same data many more times gains nothing."""
    return min(steps, max(_STEPS_ON_LITTLE_DATA, int(_MOST_EPOCHS * steps_per_epoch)))
