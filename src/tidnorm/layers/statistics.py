"""Operations on the statistics of all the batch norms in a model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch, call, check_iterable
from tidnorm._core.errors import InputError
from tidnorm._core.internals import StockBatchNorm, copy_each
from tidnorm._core.isolation import isolated, override
from tidnorm.kernels import distributed, moments, reference
from tidnorm.kernels.contract import PASSES
from tidnorm.layers.base import Norm
from tidnorm.layers.batchnorm import BatchNorm


def freeze(model: nn.Module) -> None:
    """Train the model's batch norms on their running statistics from now on, and stop updating those."""
    layers = [layer for layer in model.modules() if isinstance(layer, BatchNorm)]
    if not layers:
        raise InputError("The model has no tidnorm batch norm to freeze. Call tidnorm.convert first.")
    for layer in layers:
        layer.freeze()


def align_clocks(layers: Sequence[nn.Module]) -> None:
    """Give every layer the pass count of the most used, so that skipped layers freeze on time."""
    clocks: dict[torch.device, list[Tensor]] = {}
    for layer in layers:
        if isinstance(layer, BatchNorm):
            counters = layer.counters
            clocks.setdefault(counters.device, []).append(counters[PASSES])
    for passes in clocks.values():
        copy_each(passes, [torch.stack(passes).max()] * len(passes))


@contextmanager
def batch_statistics(model: nn.Module) -> Iterator[ExitStack]:
    """Run the norms as in training and the rest in eval mode, with no gradient, update or collective."""
    with isolated(model) as stack:
        for layer in model.modules():
            if isinstance(layer, Norm | StockBatchNorm):
                layer.training = True
            if isinstance(layer, BatchNorm):
                override(stack, layer, "sync", False)
            elif isinstance(layer, StockBatchNorm):
                # Without running statistics a stock layer uses the batch's, and SyncBatchNorm in eval
                # mode does so without communicating.
                override(stack, layer, "track_running_stats", False)
                override(stack, layer, "running_mean", None)
                override(stack, layer, "running_var", None)
                layer.training = not isinstance(layer, nn.SyncBatchNorm)
        yield stack


def recalibrate(model: nn.Module, batches: Iterable[Batch]) -> None:
    """Replace the running statistics by the mean and variance of each layer's input over all real tokens.

    It makes one pass, with dropout off and the norms as in training, and serves stock batch norms too.
    Layers with `sync` pool their result over ranks. A frozen layer is left alone, because the weights have
    been trained to its statistics. Nothing changes if the pass fails.
    """
    check_iterable(batches)
    layers: dict[str, Any] = {
        name or type(layer).__name__: layer
        for name, layer in model.named_modules()
        if (isinstance(layer, BatchNorm) and not layer.frozen)
        or (isinstance(layer, StockBatchNorm) and layer.running_mean is not None)
    }
    if not layers:
        raise InputError(
            "The model has no batch norm to recalibrate. Frozen layers keep their statistics, "
            "because the weights have been trained to them."
        )
    groups = {name: layer.process_group() for name, layer in layers.items() if isinstance(layer, BatchNorm)}
    totals = {
        name: torch.zeros(1, 3, layer.num_features, dtype=torch.float64) for name, layer in layers.items()
    }

    def add_batch(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(("x", "mask"), args, strict=False)) | kwargs
        x = given["x"] if "x" in given else given["input"]
        if isinstance(layer, BatchNorm):
            x = x.movedim(1, -1) if layer.channels_first else x
            seen = moments(x, layer.resolve_mask(x, given.get("mask")))
        else:
            seen = moments(x.movedim(1, -1))
        if seen.count > 0:
            part = torch.stack(torch.broadcast_tensors(*seen)).cpu().double()
            totals[name] = torch.stack(reference.merge(torch.cat([totals[name], part[None]])))[None]

    with batch_statistics(model) as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(partial(add_batch, name), with_kwargs=True))
        for batch in batches:
            call(model, batch)

    for name, group in groups.items():
        if group is not None:
            totals[name] = distributed.pool_moments(totals[name].to(layers[name].running_mean.device), group)
    reached = {name: total[0] for name, total in totals.items() if total[0, 0, 0] >= 2}
    if not reached:
        raise InputError("recalibrate needs two or more real tokens, and the batches gave fewer.")
    for name, total in reached.items():
        if not total.isfinite().all():
            raise InputError(
                f"{name} got non-finite input, so no statistics were changed. Check the batches."
            )
    for name, (_, mean, var) in reached.items():
        layers[name].running_mean.copy_(mean)
        layers[name].running_var.copy_(var)
        layers[name].num_batches_tracked.clamp_(min=1)
