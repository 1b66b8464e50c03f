"""Swaps a model's norms for batch norms that follow its padding mask."""

import warnings
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from tidnorm._core.errors import InputError
from tidnorm._core.internals import is_sharded
from tidnorm._core.models import unwrap
from tidnorm.convert.install import install, replacement
from tidnorm.convert.summary import left_norms
from tidnorm.layers import NORM_NAMES, Norm
from tidnorm.layers.recognise import TokenNorm, recognise
from tidnorm.masks import MaskFunction, check_mask_function, routers

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    norm: str = "balanced",
    *,
    include: str | Callable[[str], bool] | None = None,
    allow_trained: bool = False,
    mask: MaskFunction | None = None,
    **layer_options: Any,
) -> Model:
    """Swap the model's LayerNorms, RMSNorms and `nn.BatchNorm1d`s for `norm`, in place, and return it.

    The model keeps its class, its parameter names and its Parameter objects. In training each new layer
    takes its statistics from the real tokens, by a mask that follows a known convention or by `mask`,
    or raises a `MaskError`. Nothing is changed if this function raises.

    Args:
        norm: The short name of the new layers.
        include: A glob or a predicate on module names. By default, every norm.
        allow_trained: Also swap per-token norms that have been trained, although that ruins the model
            until it is trained again. `distill` is the way to keep what it has learned.
        mask: For a model with another kind of mask. It gets the model's arguments, and returns a boolean
            (batch, time) tensor that is True on real tokens, None if all are real, or a dict from globs
            on the layers' names to those.
        layer_options: Passed to each new layer. `balanced` needs `total_steps`.
    """
    _check_arguments(model, norm, include, mask, layer_options)
    inner = unwrap(model)
    selected = _matcher(include)
    found = {name: recognise(module) for name, module in inner.named_modules() if name and selected(name)}
    upgrades = norm not in ("ln", "rms")
    names = [
        name for name, kind in found.items() if kind or (upgrades and _is_stock(inner.get_submodule(name)))
    ]
    if not names:
        raise _nothing_matched(inner, include)
    if not allow_trained:
        for name in names:
            _refuse_trained(name, inner.get_submodule(name), found[name])
    layers = {}
    for name in names:
        try:
            layers[name] = replacement(inner.get_submodule(name), norm, **layer_options)
        except InputError as error:
            raise InputError(f"Cannot convert {name}: {error}") from error
    install(inner, layers, mask)
    if left := [name for name in left_norms(inner) if selected(name) and name not in layers]:
        warnings.warn(
            f"tidnorm left {len(left)} norm(s) as they are, such as {left[0]}: it swaps only per-token norms "
            "over the last axis and nn.BatchNorm1d. print(tidnorm.describe(model)) lists them.",
            stacklevel=2,
        )
    return model


def set_mask(model: nn.Module, mask: MaskFunction | None) -> None:
    """Give a converted or loaded model a mask function, as `convert` takes it, or None to have it found."""
    check_mask_function(mask)
    found = routers(model)
    if not found:
        raise InputError(
            "The model has no converted batch norm to give a mask to. Call tidnorm.convert first."
        )
    for router in found:
        router.function = mask


def _check_arguments(
    model: object, norm: str, include: object, mask: object, options: dict[str, Any]
) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"convert takes a torch.nn.Module, not {type(model).__name__}.")
    if norm not in NORM_NAMES:
        raise InputError(f"There is no norm {norm!r}. Choose from {', '.join(NORM_NAMES)}.")
    if norm == "balanced" and "total_steps" not in options:
        raise InputError(
            "Balanced BN freezes near the end of training, so it needs total_steps, the number of optimizer "
            "steps. Pass total_steps=None if that is unknown, or if a tidnorm callback will fill it in."
        )
    if not (include is None or isinstance(include, str) or callable(include)):
        raise InputError(f"include must be a glob or a function of a module's name, not {include!r}.")
    check_mask_function(mask)
    if isinstance(model, nn.parallel.DistributedDataParallel) or is_sharded(model):
        raise InputError("The model is already distributed. Convert it before wrapping it in DDP or FSDP.")


def _matcher(include: str | Callable[[str], bool] | None) -> Callable[[str], bool]:
    if isinstance(include, str):
        return lambda name: fnmatchcase(name, include)
    return include or (lambda name: True)


def _is_stock(module: nn.Module) -> bool:
    """A subclass with a forward of its own does something more, which a swap would drop."""
    return isinstance(module, nn.BatchNorm1d) and type(module).forward is nn.BatchNorm1d.forward


def _nothing_matched(model: nn.Module, include: object) -> InputError:
    names = [name for name, module in model.named_modules() if recognise(module) or _is_stock(module)]
    if names == [""]:
        return InputError(
            "The model is itself a norm, so it cannot be swapped in place. Use tidnorm's layers."
        )
    if include is not None and names:
        shown = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        return InputError(f"include={include!r} matches none of the model's norms, which are named {shown}.")
    if any(isinstance(module, Norm) for module in model.modules()):
        return InputError(f"{type(model).__name__} is already converted: it has no other norm to swap.")
    for name, kind in left_norms(model).items():
        return InputError(
            f"{name} is a {kind}, and like the model's other norms it cannot be swapped. That takes a "
            "per-token norm over the last axis, of known width and with one argument, or an nn.BatchNorm1d."
        )
    return InputError(
        f"{type(model).__name__} has no module that acts as a LayerNorm, an RMSNorm or an nn.BatchNorm1d. "
        "A call of F.layer_norm inside a larger module cannot be swapped: make it a module of its own."
    )


def _refuse_trained(name: str, module: nn.Module, kind: TokenNorm | None) -> None:
    vectors = [] if kind is None else [vector for vector in module.parameters() if not vector.is_meta]
    if any((vector != vector[0]).any() for vector in vectors):
        raise InputError(
            f"{name} has been trained: its weights vary by channel, and swapping it would drop the model to "
            "chance. Use tidnorm.distill(model, batches) for a trained model, or pass allow_trained=True "
            "to train it again."
        )
