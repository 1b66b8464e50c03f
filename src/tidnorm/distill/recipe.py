"""The constants of the method. They are the same for every model, but for two."""

from dataclasses import dataclass, replace

from torch import nn

from tidnorm._core.huggingface.models import answers_questions, generates
from tidnorm.distill.linear import is_linear, matrix, untied_modules

_WEIGHT_STEPS = 1.95e10  # Steps times weights: about the same work for any model between the limits.
_FEWEST_STEPS, _MOST_STEPS = 550, 2200
_FEWEST_STEPS_TO_CHOOSE = 900  # A distribution over words or spans is the hardest output to match.
_MOST_EPOCHS = 10
_FOR_SIGNALS = 4  # Times the steps and the passes.
_STEPS_ON_LITTLE_DATA = 100


@dataclass(frozen=True, kw_only=True)
class Recipe:
    step_tokens: int = 1024
    odd_every: int = 12  # One odd batch follows this many of the user's.

    most_calibration_tokens: int = 64_000
    ridge: float = 3.0  # Relative to the median variance of a layer's inputs.
    block_rate: float = 1.8e-2
    block_damping: float = 0.5

    hidden_weight: float = 0.3
    hidden_weight_if_pooled: float = 20.0  # The gradient from one row an example is mostly noise.
    output_weight: float = 0.1
    kl_weight: float = 2.0

    rate: float = 9e-4  # The largest step of a matrix, relative to its norm.
    affine_rate: float = 5e-4
    steps_at_full_rate: int = 160  # Noise limits a longer run, so its rates are lower.
    caution: float = 0.7  # A layer's rate falls as this power of the loss's sensitivity to it.
    warmup: float = 0.05
    damping: float = 0.15  # Relative to the mean eigenvalue of a layer's input covariance.

    def for_signals(self) -> "Recipe":
        """A model of pictures has most to learn in its first layers, to which the loss is most sensitive."""
        return replace(self, caution=0.0, hidden_weight_if_pooled=5.0)

    def calibration_tokens(self, steps: int) -> int:
        return min(8000 + 100 * steps, self.most_calibration_tokens)

    def block_steps(self, steps: int) -> int:
        return steps // 2

    def schedule(self, step: int, steps: int) -> float:
        """The share of its peak that a rate has at this step."""
        warmup = self.warmup * steps
        return min((step + 1) / warmup, (steps - step) / (steps - warmup), 1.0)


def default_steps(model: nn.Module) -> int:
    weights = sum(matrix(layer).numel() for layer in untied_modules(model).values() if is_linear(layer))
    fewest = _FEWEST_STEPS_TO_CHOOSE if generates(model) or answers_questions(model) else _FEWEST_STEPS
    return int(min(max(_WEIGHT_STEPS / max(weights, 1), fewest), _MOST_STEPS))


def steps_for_data(steps: int, steps_per_epoch: float, signals: bool) -> int:
    """Going over the same data many more times gains nothing, unless it is varied as signals are."""
    factor = _FOR_SIGNALS if signals else 1
    return min(factor * steps, max(_STEPS_ON_LITTLE_DATA, int(factor * _MOST_EPOCHS * steps_per_epoch)))
