"""The constants of the method. They are the same for every model."""

from dataclasses import dataclass

from torch import nn

from tidnorm.surgery.distill.linear import is_linear, matrix, untied_modules

_WEIGHT_STEPS = 2.3e10  # Steps times weights: about the same work for any model between the limits.
_FEWEST_STEPS, _MOST_STEPS = 550, 2200
_FEWEST_STEPS_TO_GENERATE = 900  # A distribution over words is the hardest output to match.
_MOST_EPOCHS = 10
_STEPS_ON_LITTLE_DATA = 100


@dataclass(frozen=True, kw_only=True)
class Recipe:
    step_tokens: int = 1024
    odd_every: int = 12  # One odd batch follows this many of the user's.

    calibration_tokens: int = 14_000
    ridge: float = 1.5  # Relative to the median variance of a layer's inputs.
    gate_spread: float = 0.4  # Gates are tried where the norm's gain varies more, from decile to decile.

    hidden_weight: float = 0.5
    hidden_weight_if_pooled: float = 1.5  # A head that reads one row an example teaches little by itself.
    output_weight: float = 0.2
    kl_weight: float = 2.0

    rate: float = 1.5e-3  # The largest step of a matrix, relative to its norm.
    affine_rate: float = 5e-4
    steps_at_full_rate: int = 160  # Noise limits a longer run, so its rates are lower.
    momentum: float = 0.9
    warmup: float = 0.05
    damping: float = 0.15  # Relative to the mean eigenvalue of a layer's input covariance.


def default_steps(model: nn.Module) -> int:
    weights = sum(matrix(layer).numel() for layer in untied_modules(model).values() if is_linear(layer))
    fewest = _FEWEST_STEPS_TO_GENERATE if getattr(model, "can_generate", bool)() else _FEWEST_STEPS
    return int(min(max(_WEIGHT_STEPS / max(weights, 1), fewest), _MOST_STEPS))


def steps_for_data(steps: int, steps_per_epoch: float) -> int:
    """Going over the same data many more times gains nothing."""
    return min(steps, max(_STEPS_ON_LITTLE_DATA, int(_MOST_EPOCHS * steps_per_epoch)))
