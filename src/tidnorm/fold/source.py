"""Read the model that is to be folded: what each of its norms computes, and whether its training is done."""

import torch
from torch import nn

from tidnorm._core.errors import InputError
from tidnorm._core.internals import StockBatchNorm
from tidnorm.fold.graph import Affine
from tidnorm.layers import BalancedBatchNorm, MaskedBatchNorm, Norm
from tidnorm.layers.recognise import find_norms

_STOCK_FORWARDS = (StockBatchNorm.forward, nn.SyncBatchNorm.forward)


def read_norms(model: nn.Module) -> tuple[dict[str, Affine], dict[str, str]]:
    """The eval-mode map of each norm that has one, and why each other norm has none."""
    affine, left = {}, {}
    for name, module in model.named_modules():
        if isinstance(module, Norm):
            if (vectors := module.scale_shift()) is None:
                left[name] = f"{type(module).__name__} is not a fixed scale and shift, so it stays"
            else:
                affine[name] = Affine(*(vector.detach().cpu().double() for vector in vectors))
        elif isinstance(module, StockBatchNorm):
            if type(module).forward not in _STOCK_FORWARDS:
                left[name] = f"{type(module).__name__} does more than normalise, so it stays"
            elif module.running_mean is None:
                left[name] = "it has no running statistics (track_running_stats=False), so it stays"
            else:
                affine[name] = _stock_affine(module)
    for name in find_norms(model):
        left[name] = "it normalises each token by its own statistics, so it stays"
    for name, vectors in affine.items():
        if not all(vector.isfinite().all() for vector in vectors):
            raise InputError(f"{name} holds non-finite weights or statistics. Fold an earlier checkpoint.")
    return affine, left


def read_bounds(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those of each norm that clamps its input."""
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, MaskedBatchNorm))
    return {name: layer.bounds.cpu().double() for name, layer in layers if layer.clamp}


def _stock_affine(norm: StockBatchNorm) -> Affine:
    mean, var, weight, bias = (
        torch.tensor(default) if vector is None else vector.detach().cpu().double()
        for vector, default in (
            (norm.running_mean, 0),
            (norm.running_var, 1),
            (norm.weight, 1),
            (norm.bias, 0),
        )
    )
    scale = weight * (var + norm.eps).rsqrt()
    return Affine(scale, bias - scale * mean)


def unfinished_training(model: nn.Module) -> str | None:
    """A warning, if balanced norms were to freeze and training stopped first."""
    early = [
        module
        for module in model.modules()
        if isinstance(module, BalancedBatchNorm) and module.freeze_after is not None and not module.frozen
    ]
    # A norm that training never reached, in a model that did freeze, has nothing to finish.
    if any(isinstance(module, BalancedBatchNorm) and module.frozen for module in model.modules()):
        early = [module for module in early if module.passes]
    if not early:
        return None
    return (
        f"Training stopped before the freeze: {early[0].name} made {early[0].passes} of the "
        f"{early[0].freeze_after} passes that lead to it, so the model may score worse than in training. "
        "To finish, call tidnorm.freeze(model) on the unfolded model, train for a quarter as many steps "
        "again, then fold."
    )
