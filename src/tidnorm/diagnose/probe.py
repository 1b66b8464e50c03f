"""Run a model with each of its batch norms under outside control, and leave no trace in it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tidnorm._core.errors import InputError, MaskError, MaskMisfitError
from tidnorm._core.internals import StockBatchNorm, is_sharded
from tidnorm._core.isolation import isolated, override, same_draws
from tidnorm._core.tensors import widened
from tidnorm.diagnose.calls import Intervention, Mode, NormCall, as_in_eval
from tidnorm.diagnose.cases import Case
from tidnorm.diagnose.norms import NormLayer
from tidnorm.diagnose.statistics import Statistics
from tidnorm.layers import BatchNorm, Norm
from tidnorm.masks import Router, names, routers
from tidnorm.masks.layouts import thinned

Observer = Callable[[NormCall], None]


class Probe:
    """Use `probing` to get one."""

    def __init__(self, model: nn.Module, norms: Sequence[NormLayer], router: Router) -> None:
        self.model, self.norms, self._router = model, norms, router
        self.sequence_first = any(
            isinstance(module, nn.MultiheadAttention) and not module.batch_first for module in model.modules()
        )
        self._routers = [router for router in routers(model) if router.model() is model]
        self._handed_masks = any(isinstance(m, Norm) and m.mask_source is None for m in model.modules())

    def run(self, case: Case, intervention: Intervention, observe: Observer | None = None) -> Any:
        """The model's output. `intervention` decides for each live norm, and `observe` sees every norm."""
        turns: Counter[NormLayer] = Counter()

        def decide(norm: NormLayer, x: Tensor, mask: Tensor | None) -> tuple[NormCall, Mode | Statistics]:
            call = NormCall(norm, turns[norm], x, mask, case, self.sequence_first, self._padding)
            turns[norm] += 1
            if observe is not None:
                observe(call)
            return call, intervention(call) if norm.live else Mode.EVAL

        with ExitStack() as stack:
            stack.enter_context(same_draws(self.model))
            for router in self._routers if case.function else ():
                override(stack, router, "function", case.function)
            if intervention is not as_in_eval or observe is not None:
                for norm in self.norms:
                    _take_over(norm, partial(decide, norm), stack)
            return case.inputs.run(self.model)

    def _padding(self, call: NormCall) -> Tensor | None:
        """The real tokens of a norm that is given no mask."""
        rows, masks = call.x.shape[:-1], call.case.masks_for(names.is_target(call.norm.name))
        try:
            source = self._router.sources.get(call.norm.name)
            return None if source is None else source.find(call.x).real
        except MaskMisfitError:
            return next((real for mask in masks if (real := thinned(mask, rows)) is not None), None)
        except MaskError:
            if call.norm.live or not self._handed_masks:
                raise
            return next((mask for mask in masks if mask.shape == rows), None)


@contextmanager
def probing(model: nn.Module, norms: Sequence[NormLayer]) -> Iterator[Probe]:
    """Isolated, and without communication."""
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"{name} has no values yet. Run the model once or load its weights first.")
    if is_sharded(model):
        raise InputError(
            "The model is sharded, and running it would communicate between ranks. "
            "Load the full state dict into an unsharded model, and diagnose that."
        )
    unrouted = {norm.name: norm.module for norm in norms if getattr(norm.module, "mask_source", None) is None}
    with isolated(model) as stack:
        router = Router(model, unrouted, None)
        stack.callback(router.remove, model)
        for module in model.modules():
            if isinstance(module, BatchNorm):
                override(stack, module, "sync", False)
        yield Probe(model, norms, router)


Decide = Callable[[Tensor, Tensor | None], tuple[NormCall, Mode | Statistics]]


def _take_over(norm: NormLayer, decide: Decide, stack: ExitStack) -> None:
    """Replace the norm's `forward` until the stack closes. Unlike a hook, this also sees direct calls."""
    module = norm.module
    if isinstance(module, Norm):
        override(stack, module, "training", True)  # Only then does a layer ask for its mask.
    control = _stock if norm.stock else _ours if isinstance(module, Norm) else _watched
    override(stack, module, "forward", partial(control, norm, module.forward, decide))


def _ours(
    norm: NormLayer, forward: Callable[..., Tensor], decide: Decide, x: Tensor, mask: Any = None
) -> Tensor:
    layer = norm.module
    axis = 1 if layer.channels_first else -1
    tokens = x.movedim(axis, -1)
    if tokens.shape[-1] != layer.num_features:
        return forward(x, mask)  # Raises the layer's own error.
    call, choice = decide(tokens, layer.resolve_mask(tokens, mask))
    if isinstance(choice, Statistics):
        x = _restandardised(call, choice).movedim(-1, axis)
    if choice is Mode.TRAINING:
        return forward(x, call.mask)
    layer.training = False
    try:
        return forward(x)
    finally:
        layer.training = True


def _watched(norm: NormLayer, forward: Callable[..., Any], decide: Decide, *args: Any, **kwargs: Any) -> Any:
    """A per-token norm, which is only looked at."""
    decide(torch.atleast_2d(next(chain(args, kwargs.values()))), None)
    return forward(*args, **kwargs)


def _stock(norm: NormLayer, forward: Callable[..., Any], decide: Decide, *args: Any, **kwargs: Any) -> Any:
    layer = norm.module
    if (
        getattr(forward, "__func__", None) is StockBatchNorm.forward and args
    ):  # Spares the interception's time.
        running = layer.running_mean, layer.running_var
        return _normalise(decide, args[0], *running, weight=layer.weight, bias=layer.bias, eps=layer.eps)
    with _Interception(decide) as interception:
        output = forward(*args, **kwargs)
    if not interception.seen:
        raise InputError(
            f"{norm.name} ({type(layer).__name__}) does not call torch.nn.functional.batch_norm, so how "
            "it works in training is unknown. Replace it with a stock or a tidnorm layer to diagnose it."
        )
    return output


class _Interception(TorchFunctionMode):
    """Catches the normalisation itself: subclasses transpose before it and apply activations after it."""

    def __init__(self, decide: Decide) -> None:
        self.decide, self.seen = decide, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        self.seen = True
        return _normalise(self.decide, *args, **kwargs | {"training": False})


def _normalise(decide: Decide, x: Tensor, mean: Tensor, var: Tensor, **options: Any) -> Tensor:
    """Eval mode with the batch's statistics in place of the running ones is training mode."""
    call, choice = decide(x.movedim(1, -1), None)
    if choice is Mode.TRAINING and x.numel():
        mean, var = call.statistics.mean.to(mean.dtype), call.statistics.var.to(var.dtype)
    elif isinstance(choice, Statistics):
        x = _restandardised(call, choice).movedim(-1, 1)
    return F.batch_norm(x, mean, var, **options)


def _restandardised(call: NormCall, statistics: Statistics) -> Tensor:
    """The input on which eval mode gives what normalising by `statistics` would."""
    running, eps = call.norm.running, call.norm.module.eps
    scale = ((running.var + eps) / (statistics.var + eps)).sqrt()
    return torch.addcmul(running.mean - statistics.mean * scale, widened(call.x), scale).to(call.x.dtype)
