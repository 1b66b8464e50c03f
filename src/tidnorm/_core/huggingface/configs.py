"""Describe a Hugging Face model by its config, and build it again without running code from that."""

import inspect
import json
import sys
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import nn

from tidnorm._core.errors import InputError, import_extra

# Transformers can fetch and run code for these.
_CODE_KEYS = ("auto_map", "custom_pipelines")
_CODE_SUFFIX = "_implementation"
_BUILT_IN_ATTENTION = ("eager", "sdpa")


def describe(model: Any) -> dict[str, Any]:
    """Empty unless the model's class is one that transformers ships."""
    kind, transformers = type(model), sys.modules.get("transformers")
    if (
        not kind.__module__.startswith("transformers.")
        or getattr(transformers, kind.__name__, None) is not kind
    ):
        return {}
    generation = getattr(model, "generation_config", None)
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)  # Often a path on the machine that trained it.
    return {
        "library": "transformers",
        "config": config,
        "attention": model.config._attn_implementation,
        "generation": generation and json.loads(generation.to_json_string()),
    }


def is_described(described: dict[str, Any]) -> bool:
    return described.get("library") == "transformers"


def rebuilt(described: dict[str, Any]) -> Iterator[nn.Module]:
    """A model with arbitrary weights for each setting of the switches that its config does not record.

    The defaults come first. One such switch is `add_pooling_layer`.
    """
    transformers = import_extra("transformers", "transformers")
    kind: Any = getattr(transformers, described["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise InputError(
            f"transformers {transformers.__version__} has no model class {described['class']!r}. "
            "Upgrade it, or pass a fresh instance as model=."
        )
    pretrained: Any = kind
    defaults = {name: item.default for name, item in inspect.signature(kind).parameters.items()}
    switches = {name: (value, not value) for name, value in defaults.items() if isinstance(value, bool)}
    attention = described["attention"] if described["attention"] in _BUILT_IN_ATTENTION else None
    skip_initialisation = import_extra("transformers.initialization", "transformers").no_init_weights
    for values in product(*switches.values()):
        config = pretrained.config_class.from_dict(_decoded(described["config"]))
        with torch.random.fork_rng([]), skip_initialisation():
            options = dict(zip(switches, values, strict=True))
            model = pretrained._from_config(config, attn_implementation=attention, **options)
        if described["generation"]:
            model.generation_config = transformers.GenerationConfig.from_dict(described["generation"])
        yield model


def _decoded(config: Any) -> Any:
    """Without what names code, and with the infinities that JSON cannot spell."""
    if isinstance(config, list):
        return [_decoded(item) for item in config]
    if not isinstance(config, dict):
        return config
    if list(config) == ["__float__"]:
        return float(config["__float__"])
    return {key: _decoded(config[key]) for key in config if key not in _CODE_KEYS and _CODE_SUFFIX not in key}
