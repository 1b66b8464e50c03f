"""Puts other norms in a model's norms' places, and describes the result so that it can be done again."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor, nn

from tidnorm._core.errors import InputError, MaskError
from tidnorm._core.huggingface.checkpoints import guard_pretrained
from tidnorm._core.internals import table
from tidnorm._core.models import replace_modules
from tidnorm._core.recipes import Record
from tidnorm.layers import NORMS, BatchNorm, Norm, make_norm
from tidnorm.layers.recognise import TokenNorm, recognise_any
from tidnorm.masks import MaskFunction, Router

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass
class Origin(Record):
    """The module that a layer replaced."""

    section = "norms"

    kind: str
    is_layer_norm: bool  # Whether it was an `nn.LayerNorm`, which optimizers treat apart.

    def describe(self, module: nn.Module) -> dict[str, Any]:
        source = getattr(module, "mask_source", None)
        return {
            "norm": short_name(module),
            "options": module.options() if isinstance(module, Norm) else {"eps": module.eps},
            "supplied_mask": source is not None and source.routing.function is not None,
        }


def replacement(old: nn.Module, norm: str = "bn", **options: Any) -> nn.Module:
    """A layer of the kind `norm` that holds `old`'s Parameter objects, under their names.

    `old` is a per-token norm, or a stock `nn.BatchNorm1d`, whose statistics are kept too.
    """
    found = _as_token_norm(old)
    like = next(chain(old.parameters(), old.buffers()), None)
    settings = _settings(old, found, norm)
    if like is not None:
        settings |= {"device": like.device, "dtype": like.dtype}
    layer = make_norm(norm, found.width, **settings | options)
    renamed: dict[str, str] = {}
    for role, name in (("weight", found.weight_name), ("bias", found.bias_name)):
        if name is not None and getattr(layer, role, None) is not None:
            setattr(layer, role, getattr(old, name))
            renamed |= {role: name} if name != role else {}
    if renamed:
        _keep_names(layer, renamed)
    if isinstance(old, nn.BatchNorm1d) and old.running_mean is not None:
        _keep_statistics(old, layer)
    # Some models read these off their norms.
    for name in ("normalized_shape", "variance_epsilon"):
        if hasattr(old, name) and not hasattr(layer, name):
            setattr(layer, name, getattr(old, name))
    return layer.train(old.training)


def install(model: nn.Module, layers: Mapping[str, nn.Module], mask: MaskFunction | None = None) -> None:
    """Put each layer in the place of the module of that name, and route the model's masks to it."""
    for name, layer in layers.items():
        old = model.get_submodule(name)
        (Origin.all_in(old).get("") or Origin(type(old).__name__, isinstance(old, nn.LayerNorm))).attach(
            layer
        )
        if isinstance(layer, Norm):
            layer.name = name
    replace_modules(model, layers)
    if pooling := {name: layer for name, layer in layers.items() if _has_statistics(layer)}:
        for source in Router(model, pooling, mask).sources.values():
            vars(source.norm)["mask_source"] = source
    guard_pretrained(model, filter(None, (_parameter_near(model, name) for name in layers)))


def short_name(layer: nn.Module) -> str:
    kinds: dict[str, type] = {"ln": nn.LayerNorm, "rms": nn.RMSNorm, **NORMS}
    return next(name for base in type(layer).__mro__ for name, kind in kinds.items() if kind is base)


def replay(model: nn.Module, entries: list[dict[str, Any]]) -> None:
    """Make the swaps of a recipe in a fresh instance. Those that it already has are left as they are."""
    done = Origin.all_in(model)
    groups: dict[bool, dict[str, nn.Module]] = {}
    for entry in entries:
        name, norm = entry["name"], entry["norm"]
        if name in done and short_name(model.get_submodule(name)) == norm:
            continue
        layer = replacement(model.get_submodule(name), norm, **entry["options"])
        groups.setdefault(entry["supplied_mask"], {})[name] = layer
    for supplied, layers in groups.items():
        install(model, layers, _mask_function_is_missing if supplied else None)


def _has_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, Norm) and next(layer.buffers(), None) is not None


def _mask_function_is_missing(*args: Any, **kwargs: Any) -> None:
    raise MaskError(
        "This model was trained with a mask function, which cannot be saved. "
        "To train it further, call tidnorm.set_mask(model, function)."
    )


def _as_token_norm(old: nn.Module) -> TokenNorm:
    if isinstance(old, nn.BatchNorm1d):
        weight, bias = (name if getattr(old, name) is not None else None for name in ("weight", "bias"))
        return TokenNorm(
            width=old.num_features, eps=old.eps, centred=True, weight_name=weight, bias_name=bias
        )
    found = recognise_any(old)
    if found is None:
        raise InputError(f"{type(old).__name__} is not a LayerNorm, an RMSNorm or an nn.BatchNorm1d.")
    return found


def _settings(old: nn.Module, found: TokenNorm, norm: str) -> dict[str, Any]:
    """The options that follow from the old layer."""
    affine, bias, stock = (
        found.weight_name is not None,
        found.bias_name is not None,
        isinstance(old, nn.BatchNorm1d),
    )
    if norm in ("ln", "rms"):
        if stock or found.weight_offset:
            reason = "has its channels first" if stock else "stores its weight as an offset from 1"
            raise InputError(f"{type(old).__name__} {reason}, which torch's {norm} cannot do.")
        return {"eps": found.eps, "elementwise_affine": affine} | ({"bias": bias} if norm == "ln" else {})
    # A per-token eps is not carried over: BERT's 1e-12 would blow up a constant channel.
    settings = {
        "affine": affine,
        "bias": bias,
        "channels_first": stock or found.channels_first,
        "weight_offset": found.weight_offset,
    }
    if stock and issubclass(NORMS.get(norm, Norm), BatchNorm):
        return settings | {"eps": old.eps} | ({} if old.momentum is None else {"momentum": old.momentum})
    return settings


def _keep_statistics(old: nn.BatchNorm1d, layer: nn.Module) -> None:
    if isinstance(layer, BatchNorm) and not layer.running_mean.is_meta:
        layer.load_state_dict({name: getattr(old, name) for name in _STATISTICS}, strict=False)


def _keep_names(layer: nn.Module, renamed: dict[str, str]) -> None:
    """Register the parameters under their old names, with `weight` and `bias` as plain attributes."""
    parameters = table(layer, "parameters")
    parameters.update({renamed.get(role, role): parameters.pop(role) for role in list(parameters)})
    aliases = _Aliases(renamed)
    aliases(layer)
    layer.register_forward_pre_hook(aliases)
    layer.register_load_state_dict_post_hook(aliases)


class _Aliases:
    """Follows a parameter that sharding or loading has exchanged for another object."""

    def __init__(self, renamed: dict[str, str]) -> None:
        self.renamed = renamed

    def __call__(self, layer: nn.Module, *_: Any) -> None:
        for role, name in self.renamed.items():
            parameter: Tensor = getattr(layer, name)
            if getattr(layer, role, None) is not parameter:
                vars(layer)[role] = parameter


def _parameter_near(model: nn.Module, name: str) -> str | None:
    """The name of the layer's first parameter, or if it has none, of its parent's."""
    for owner in (name, name.rpartition(".")[0]):
        for key, _ in model.get_submodule(owner).named_parameters(prefix=owner):
            return key
    return None
