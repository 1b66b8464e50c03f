"""Everything that decides a run, checked on construction."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, get_args, get_origin

from tidnorm._core.errors import InputError

TaskName = Literal["tag", "classify", "lm", "translate", "image"]
NormName = Literal["ln", "rms", "bn", "rbn", "balanced", "brn", "powernorm", "mabn", "dyt"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One run. `presets.settings_for` fills it in for a task; docs/compare.md explains each field."""

    task: TaskName
    preset: str = "tiny"
    seed: int = 0

    norm: NormName = "balanced"
    placement: Literal["post", "pre"] = "post"
    norm_scope: Literal["encoder", "everywhere"] = "encoder"
    norm_layers: int | None = None
    momentum: float = 0.05
    penalty_weight: float = 0.01
    mean_weight: float | None = None
    std_weight: float | None = None
    l1_variance: bool = False
    strength: float = 0.5
    freeze_at: float = 0.8
    ending: Literal["freeze", "none", "renorm"] = "freeze"

    width: int = 64
    layers: int = 3
    decoder_layers: int = 1
    heads: int = 4
    feedforward: int = 128
    convolution: bool = False
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    token_dropout: float = 0.0

    vocab_size: int = 8000
    max_length: int = 128
    image_size: int = 32
    patch_size: int = 4
    augment: bool = False

    steps: int | None = 1000
    epochs: float | None = None
    batch_size: int = 32
    batch_tokens: int | None = None
    order: Literal["sorted", "shuffled"] = "sorted"
    learning_rate: float = 3e-3
    warmup: float = 0.1
    decay: Literal["linear", "inverse_sqrt", "constant"] = "linear"
    weight_decay: float = 0.01
    clip: float = 1.0
    label_smoothing: float = 0.0
    average: int = 1

    beam: int = 1
    recalibrate: bool = False
    conditioning: bool = False

    device: Literal["auto", "cpu"] = "auto"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    cuda_graphs: bool = True
    save_model: bool = True
    checkpoint_seconds: float = 5.0

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _checked(field.name, getattr(self, field.name), field.type))
        if (self.steps is None) == (self.epochs is None):
            raise InputError("Set either steps or epochs, not both.")
        if self.width % self.heads:
            raise InputError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")
        if self.image_size % self.patch_size:
            raise InputError(
                f"image_size ({self.image_size}) must be a multiple of patch_size ({self.patch_size})."
            )
        if self.convolution and self.task not in ("tag", "classify"):
            raise InputError("convolution reads the next token too, so it is only for tag and classify.")
        if self.norm_layers is not None and self.norm_layers > self.layers:
            raise InputError(f"norm_layers ({self.norm_layers}) cannot exceed layers ({self.layers}).")

    @property
    def total_steps(self) -> int:
        if self.steps is None:
            raise TypeError("These settings count epochs; `schedule.in_steps` turns them into steps.")
        return self.steps

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that must be the same for interrupted work to go on."""
        free = ("device", "cuda_graphs", "checkpoint_seconds")
        return {name: value for name, value in asdict(self).items() if name not in free}

    @property
    def data_key(self) -> tuple[str, int, int, int, int]:
        """Runs on one dataset can share their tokenised data when this is equal."""
        return self.task, self.vocab_size, self.max_length, self.image_size, self.patch_size


_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "at least 0": (
        lambda value: value >= 0,
        "seed norm_layers penalty_weight mean_weight std_weight strength weight_decay clip "
        "checkpoint_seconds",
    ),
    "at least 0 and under 1": (
        lambda value: 0 <= value < 1,
        "dropout attention_dropout activation_dropout token_dropout warmup label_smoothing",
    ),
    "above 0 and at most 1": (lambda value: 0 < value <= 1, "momentum freeze_at"),
    "at least 2": (lambda value: value >= 2, "max_length"),
}


def _checked(name: str, value: Any, annotation: Any) -> Any:
    """The value in its field's type, so that 1 and 1.0 make the same settings."""
    if get_origin(annotation) is Literal:
        if value not in get_args(annotation):
            raise InputError(f"Unknown {name} {value!r}. Choose from {', '.join(get_args(annotation))}.")
        return value
    kind, *optional = get_args(annotation) or (annotation,)
    if value is None and optional:
        return None
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind:
        wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[kind]
        raise InputError(f"{name} must be {wanted}, not {value!r}.")
    if kind in (int, float):
        wanted, allowed = next(
            ((words, test) for words, (test, names) in _RANGES.items() if name in names.split()),
            ("above 0", lambda value: value > 0),
        )
        if not (math.isfinite(value) and allowed(value)):
            raise InputError(f"{name} must be {wanted}, not {value!r}.")
    return value
