"""The presets `tiny`, `small` and `paper`, and the overrides on top of them."""

import tomllib
from dataclasses import fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from tidnorm._core.errors import InputError
from tidnorm.experiments.settings import Settings

DEFAULT_NORMS = ["ln", "bn", "rbn", "balanced"]
_DEFAULTS = {field.name: field.default for field in fields(Settings)}

# What holds for a task at every size.
_TASKS: dict[str, dict[str, Any]] = {
    "tag": {"convolution": True, "vocab_size": 30_000, "token_dropout": 0.1},
    "classify": {"max_length": 256, "token_dropout": 0.3},
    "lm": {"vocab_size": 10_000, "max_length": 32, "order": "shuffled"},
    "translate": {"label_smoothing": 0.1},
    "image": {"order": "shuffled", "weight_decay": 0.05},
}

_NARROW = {"heads": 2, "layers": 2, "dropout": 0.0, "batch_size": 64}
_TINY: dict[str, dict[str, Any]] = {
    "tag": {"layers": 4, "dropout": 0.0, "batch_tokens": 4096, "learning_rate": 5e-3},
    "classify": _NARROW | {"steps": 600, "batch_tokens": 4096, "learning_rate": 2e-3},
    "lm": _NARROW | {"dropout": 0.1, "batch_size": 32, "learning_rate": 6e-3},
    "translate": _NARROW | {"vocab_size": 4000, "steps": 1500, "batch_tokens": 1536, "learning_rate": 3.5e-3},
    "image": _NARROW | {"layers": 3, "learning_rate": 2e-3},
}

_WIDE = {"width": 256, "feedforward": 1024, "layers": 4, "learning_rate": 7e-4, "precision": "bf16"}
_SMALL: dict[str, dict[str, Any]] = {
    "tag": _WIDE | {"steps": 3000, "batch_size": 64, "dropout": 0.2},
    "classify": _WIDE | {"steps": 3000, "batch_size": 64, "vocab_size": 16_000, "learning_rate": 3e-4},
    "lm": _WIDE | {"layers": 3, "steps": 4000, "batch_size": 64, "max_length": 64, "dropout": 0.2},
    "translate": _WIDE
    | {
        "layers": 6,
        "decoder_layers": 3,
        "dropout": 0.2,
        "steps": 5000,
        "batch_size": 256,
        "batch_tokens": 4096,
        "average": 3,
        "beam": 5,
    },
    "image": _WIDE | {"layers": 6, "steps": 6000, "batch_size": 128, "augment": True},
}

# The authors published the translation recipe. The rest take the sizes of the projects they built on.
_PAPER: dict[str, dict[str, Any]] = {
    "tag": _SMALL["tag"] | {"layers": 2, "batch_size": 16, "steps": 20_000},
    "classify": _SMALL["classify"] | {"max_length": 512, "steps": 10_000},
    "lm": _SMALL["lm"] | {"dropout": 0.3, "batch_size": 120, "max_length": 32, "steps": 20_000},
    "translate": {
        "vocab_size": 10_000,
        "max_length": 256,
        "width": 512,
        "feedforward": 1024,
        "layers": 6,
        "decoder_layers": 6,
        "dropout": 0.3,
        "attention_dropout": 0.1,
        "activation_dropout": 0.1,
        "steps": None,
        "epochs": 60,
        "batch_size": 4096,
        "batch_tokens": 4096,
        "warmup": 0.12,  # 8,000 steps of 60 epochs over the whole of IWSLT14.
        "decay": "inverse_sqrt",
        "weight_decay": 1e-4,
        "clip": 0,
        "l1_variance": True,
        "average": 6,
        "beam": 5,
        "precision": "bf16",
    },
    "image": _SMALL["image"] | {"steps": 40_000},
}
_PAPER_TRANSLATION = {
    "post": {"learning_rate": 5e-4, "mean_weight": 0.0167, "std_weight": 0.0},
    "pre": {"learning_rate": 1.5e-3, "mean_weight": 2.8e-5, "std_weight": 2.8e-6},
}

PRESETS = {"tiny": _TINY, "small": _SMALL, "paper": _PAPER}

# Setting a key discards what the preset says about the keys that would overrule it.
_DISPLACES = {"steps": ["epochs"], "epochs": ["steps"], "penalty_weight": ["mean_weight", "std_weight"]}

# The only norms that read each of these settings.
_READERS = {
    **dict.fromkeys(["penalty_weight", "mean_weight", "std_weight", "l1_variance"], ("rbn",)),
    **dict.fromkeys(["strength", "freeze_at", "ending"], ("balanced",)),
    **dict.fromkeys(["momentum", "recalibrate"], ("bn", "rbn", "balanced", "brn")),
    **dict.fromkeys(
        ["norm_scope", "norm_layers"], ("rms", "bn", "rbn", "balanced", "brn", "powernorm", "mabn", "dyt")
    ),
}


def settings_for(task: str, preset: str = "tiny", **overrides: Any) -> Settings:
    """The preset's settings for a task, with overrides.

    Settings that the chosen norm does not read return to their defaults, so equal results mean the same run.
    """
    if preset not in PRESETS:
        raise InputError(f"Unknown preset {preset!r}. Choose from {', '.join(PRESETS)}.")
    _check_names(overrides)
    values = {"task": task, "preset": preset, **_TASKS.get(task, {}), **PRESETS[preset].get(task, {})}
    if (preset, task) == ("paper", "translate"):
        values |= _PAPER_TRANSLATION["pre" if overrides.get("placement") == "pre" else "post"]
    for name in _DISPLACES:
        if overrides.get(name) is not None:
            values |= dict.fromkeys(_DISPLACES[name])
    settings = Settings(**values | overrides)
    unread: dict[str, Any] = {
        name: _DEFAULTS[name] for name, norms in _READERS.items() if settings.norm not in norms
    }
    return replace(settings, **unread)


def read_overrides(path: Path) -> dict[str, Any]:
    """The settings in a TOML file of `name = value` lines."""
    try:
        overrides = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _check_names(overrides)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    return overrides


def _check_names(overrides: dict[str, Any]) -> None:
    for name in overrides:
        if name not in _DEFAULTS:
            close = get_close_matches(name, _DEFAULTS, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(_DEFAULTS)}."
            raise InputError(f"Unknown setting {name!r}. {hint}")
