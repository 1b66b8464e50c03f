"""Describe a model's class, and build it again where a config is enough."""

import json
import sys
from typing import Any

import torch
from torch import nn

from tidnorm.errors import InputError, import_extra

# Transformers can fetch and run code for these.
_CODE_KEYS = ("auto_map", "custom_pipelines")
_CODE_SUFFIX = "_implementation"
_BUILT_IN_ATTENTION = ("eager", "sdpa")


def describe(model: nn.Module) -> dict[str, Any]:
    kind = type(model)
    described: dict[str, Any] = {"class": kind.__name__}
    transformers = sys.modules.get("transformers")
    if kind.__module__.startswith("transformers.") and getattr(transformers, kind.__name__, None) is kind:
        pretrained: Any = model
        generation = getattr(pretrained, "generation_config", None)
        config = json.loads(pretrained.config.to_json_string(use_diff=False))
        config.pop("_name_or_path", None)  # Often a path on the machine that trained it.
        described |= {
            "library": "transformers",
            "config": config,
            "attention": pretrained.config._attn_implementation,
            "generation": generation and json.loads(generation.to_json_string()),
        }
    elif kind.__module__.startswith("tidnorm.experiments."):
        described["library"] = "tidnorm"
    return described


def build(described: dict[str, Any]) -> nn.Module | None:
    """A model of the described class with arbitrary weights, or None unless it is one of Hugging Face's."""
    if described.get("library") != "transformers":
        return None
    transformers = import_extra("transformers", "transformers")
    name = described["class"]
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise InputError(
            f"transformers {transformers.__version__} has no model class {name!r}. "
            "Upgrade it, or pass a fresh instance as model=."
        )
    pretrained: Any = kind
    config = pretrained.config_class.from_dict(_without_code(described["config"]))
    attention = described["attention"] if described["attention"] in _BUILT_IN_ATTENTION else None
    skip_initialisation = import_extra("transformers.initialization", "transformers").no_init_weights
    with torch.random.fork_rng([]), skip_initialisation():
        model = pretrained._from_config(config, attn_implementation=attention)
    if described["generation"]:
        model.generation_config = transformers.GenerationConfig.from_dict(described["generation"])
    return model


def _without_code(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    kept = (key for key in config if key not in _CODE_KEYS and _CODE_SUFFIX not in key)
    return {key: _without_code(config[key]) for key in kept}
