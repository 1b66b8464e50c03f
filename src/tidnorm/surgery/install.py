"""Puts other norms in a model's norms' places, and describes the result so that it can be done again."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from tidnorm.errors import InputError, MaskError
from tidnorm.layers import NORMS, BatchNorm, Norm, make_norm
from tidnorm.layers.recognise import TokenNorm, recognise
from tidnorm.surgery.pretrained_guard import guard_pretrained, remove_guards
from tidnorm.surgery.routing import MaskFunction, Router, Site, routers

_SWAP = "_tidnorm_swap"  # Holds the Origin of each installed layer.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Origin(NamedTuple):
    """The module that a layer replaced."""

    kind: str
    is_layer_norm: bool  # Whether it was an `nn.LayerNorm`, which optimizers treat apart.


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
    new = {model.get_submodule(name): layer for name, layer in layers.items()}
    for parent in list(model.modules()):
        for key, child in parent._modules.items():
            if child in new:
                parent._modules[key] = new[child]
    for old, layer in new.items():
        setattr(layer, _SWAP, getattr(old, _SWAP, Origin(type(old).__name__, isinstance(old, nn.LayerNorm))))
    for name, layer in layers.items():
        if isinstance(layer, Norm):
            layer.name = name
    pooling = {name: layer for name, layer in layers.items() if _has_statistics(layer)}
    if pooling:
        Router(model, pooling, mask)
    disable_fused_paths(model)
    guard_pretrained(model, filter(None, (_parameter_near(model, name) for name in layers)))


def swapped(model: nn.Module) -> dict[str, tuple[nn.Module, Origin]]:
    """The installed layers by name, each with what it replaced."""
    return {
        name: (layer, getattr(layer, _SWAP)) for name, layer in model.named_modules() if hasattr(layer, _SWAP)
    }


def short_name(layer: nn.Module) -> str:
    kinds: dict[str, type] = {"ln": nn.LayerNorm, "rms": nn.RMSNorm, **NORMS}
    return next(name for base in type(layer).__mro__ for name, kind in kinds.items() if kind is base)


def recipe(model: nn.Module) -> list[dict[str, Any]]:
    """The swaps made in this model, as plain data for `replay`."""
    entries = []
    for name, (layer, _) in swapped(model).items():
        options = layer.options() if isinstance(layer, Norm) else {"eps": layer.eps}
        site = getattr(layer, "mask_source", None)
        supplied = isinstance(site, Site) and site.router.mask_function is not None
        entries.append(
            {"name": name, "norm": short_name(layer), "options": options, "supplied_mask": supplied}
        )
    return entries


def replay(model: nn.Module, entries: list[dict[str, Any]]) -> None:
    """Make the swaps of `recipe` in a fresh instance. Those that it already has are left as they are."""
    done = swapped(model)
    groups: dict[bool, dict[str, nn.Module]] = {}
    for entry in entries:
        name, norm = entry["name"], entry["norm"]
        if name in done and short_name(done[name][0]) == norm:
            continue
        try:
            layer = replacement(model.get_submodule(name), norm, **entry["options"])
        except (AttributeError, InputError) as error:
            raise InputError(
                f"The saved model has a {norm} layer at {name}, which does not fit this "
                f"{type(model).__name__}: {error} Pass a fresh instance of the model that was saved."
            ) from error
        groups.setdefault(entry["supplied_mask"], {})[name] = layer
    for supplied, layers in groups.items():
        install(model, layers, _mask_function_is_missing if supplied else None)


def remove_routing(model: nn.Module) -> None:
    """Take off every hook that `install` put on. The layers stay, and the fused paths stay off."""
    for router in routers(model):
        router.remove(model)
    remove_guards(model)


def disable_fused_paths(model: nn.Module) -> None:
    """In eval mode torch's encoder computes LayerNorm from a norm's weights, and never calls the norm."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and _lacks_layer_norm(module):
            module.activation_relu_or_gelu = 0  # Only the check for the fused path reads it.
        elif isinstance(module, nn.TransformerEncoder) and any(map(_lacks_layer_norm, module.layers)):
            module.use_nested_tensor = module.enable_nested_tensor = False


def _lacks_layer_norm(layer: nn.Module) -> bool:
    return not all(isinstance(getattr(layer, name, None), nn.LayerNorm) for name in ("norm1", "norm2"))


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
    found = recognise(old)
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
    settings = {"affine": affine, "bias": bias, "channels_first": stock, "weight_offset": found.weight_offset}
    if stock and issubclass(NORMS.get(norm, Norm), BatchNorm):
        return settings | {"eps": old.eps} | ({} if old.momentum is None else {"momentum": old.momentum})
    return settings


def _keep_statistics(old: nn.BatchNorm1d, layer: nn.Module) -> None:
    if isinstance(layer, BatchNorm) and not layer.running_mean.is_meta:
        layer.load_state_dict({name: getattr(old, name) for name in _STATISTICS}, strict=False)


def _keep_names(layer: nn.Module, renamed: dict[str, str]) -> None:
    """Register the parameters under their old names, with `weight` and `bias` as plain attributes."""
    layer._parameters = {renamed.get(role, role): value for role, value in layer._parameters.items()}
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
