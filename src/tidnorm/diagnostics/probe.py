"""Run a model with each of its batch norms under outside control, and leave no trace in it."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tidnorm.batches import device_of, evaluating
from tidnorm.diagnostics.cases import Case
from tidnorm.diagnostics.sites import Site
from tidnorm.diagnostics.statistics import Statistics, widened
from tidnorm.diagnostics.visits import Mode, Rule, Visit, as_in_eval
from tidnorm.errors import InputError
from tidnorm.layers import BatchNorm, Norm

Observer = Callable[[Visit], None]


class Probe:
    """Use `probing` to get one."""

    def __init__(self, model: nn.Module, sites: Sequence[Site]) -> None:
        self.model, self.sites = model, sites
        self.sequence_first = any(
            isinstance(module, nn.MultiheadAttention) and not module.batch_first for module in model.modules()
        )
        self._device = device_of(model) or torch.device("cpu")

    def run(self, case: Case, rule: Rule, observe: Observer | None = None) -> Any:
        """The model's output, with `rule` deciding for each live norm and `observe` shown every norm."""
        turns: Counter[Site] = Counter()

        def decide(site: Site, x: Tensor, mask: Tensor | None) -> tuple[Visit, Mode | Statistics]:
            visit = Visit(site, turns[site], x, mask, case, self.sequence_first)
            turns[site] += 1
            if observe is not None:
                observe(visit)
            return visit, rule(visit) if site.live else Mode.EVAL

        # Models may change their inputs in place, and may draw random numbers even in eval mode.
        inputs = [(name, _copied(value)) for name, value in case.inputs.items()]
        devices = [] if self._device.type == "cpu" else [self._device]
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices, device_type=self._device.type))
            if rule is not as_in_eval or observe is not None:
                for site in self.sites:
                    _take_over(site, partial(decide, site), stack)
            return self.model(*dict(inputs[: case.positional]).values(), **dict(inputs[case.positional :]))


@contextmanager
def probing(model: nn.Module, sites: Sequence[Site]) -> Iterator[Probe]:
    """Dropout off, no gradients and no communication. Modes, buffers and random state come back after."""
    _check_runnable(model)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(evaluating(model))
        stack.enter_context(torch.random.fork_rng([]))  # A shuffling DataLoader draws from it.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The fused path of nn.TransformerEncoder hands its layers nested tensors.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for module in model.modules():
            if isinstance(module, BatchNorm):
                stack.callback(setattr, module, "sync", module.sync)
                module.sync = False
            if isinstance(module, torch.jit.ScriptModule):
                continue
            # Counters and quantisation observers write to their buffers in eval mode too.
            buffers = {name: buffer for name, buffer in module._buffers.items() if buffer is not None}
            stack.callback(module._buffers.update, buffers)
            module._buffers.update({name: buffer.detach().clone() for name, buffer in buffers.items()})
        yield Probe(model, sites)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else tree_map_only(Tensor, Tensor.clone, value)


def _check_runnable(model: nn.Module) -> None:
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"{name} has no values yet. Run the model once or load its weights first.")
        if type(tensor).__name__ in ("DTensor", "FlatParameter") or hasattr(tensor, "_fsdp_flattened"):
            raise InputError(
                f"{name} is sharded, and running it would communicate between ranks. "
                "Load the full state dict into an unsharded model, and diagnose that."
            )


Decide = Callable[[Tensor, Tensor | None], tuple[Visit, Mode | Statistics]]


def _take_over(site: Site, decide: Decide, stack: ExitStack) -> None:
    """Replace the norm's `forward` until the stack closes. Unlike a hook, this also sees direct calls."""
    module = site.module
    if "forward" in vars(module):
        stack.callback(vars(module).__setitem__, "forward", module.forward)
    else:
        stack.callback(vars(module).pop, "forward")
    if isinstance(module, Norm):
        # A converted model hands out its masks only while some norm is in training mode.
        module.training = True
        stack.callback(setattr, module, "training", False)
    control = _stock if site.stock else _ours if isinstance(module, Norm) else _watched
    vars(module)["forward"] = partial(control, site, module.forward, decide)


def _ours(site: Site, forward: Callable[..., Tensor], decide: Decide, x: Tensor, mask: Any = None) -> Tensor:
    layer = site.module
    axis = 1 if layer.channels_first else -1
    tokens = x.movedim(axis, -1)
    if tokens.shape[-1] != layer.num_features:
        return forward(x, mask)  # Raises the layer's own error.
    visit, choice = decide(tokens, layer.resolve_mask(tokens, mask))
    if isinstance(choice, Statistics):
        x = _restandardised(visit, choice).movedim(-1, axis)
    if choice is Mode.TRAINING:
        return forward(x, visit.mask)
    layer.training = False
    try:
        return forward(x)
    finally:
        layer.training = True


def _watched(site: Site, forward: Callable[..., Any], decide: Decide, *args: Any, **kwargs: Any) -> Any:
    """A per-token norm, which is only looked at."""
    decide(torch.atleast_2d(next(chain(args, kwargs.values()))), None)
    return forward(*args, **kwargs)


def _stock(site: Site, forward: Callable[..., Any], decide: Decide, *args: Any, **kwargs: Any) -> Any:
    layer = site.module
    if getattr(forward, "__func__", None) is _BatchNorm.forward and args:  # Spares the interception's time.
        layer._check_input_dim(*args)
        running = layer.running_mean, layer.running_var
        return _normalise(decide, args[0], *running, weight=layer.weight, bias=layer.bias, eps=layer.eps)
    with _Interception(decide) as interception:
        output = forward(*args, **kwargs)
    if not interception.seen:
        raise InputError(
            f"{site.name} ({type(layer).__name__}) does not call torch.nn.functional.batch_norm, so how "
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
    visit, choice = decide(x.movedim(1, -1), None)
    if choice is Mode.TRAINING and x.numel():
        mean, var = visit.statistics.mean.to(mean.dtype), visit.statistics.var.to(var.dtype)
    elif isinstance(choice, Statistics):
        x = _restandardised(visit, choice).movedim(-1, 1)
    return F.batch_norm(x, mean, var, **options)


def _restandardised(visit: Visit, statistics: Statistics) -> Tensor:
    """The input on which eval mode gives what normalising by `statistics` would."""
    running, eps = visit.site.running, visit.site.module.eps
    scale = ((running.var + eps) / (statistics.var + eps)).sqrt()
    return torch.addcmul(running.mean - statistics.mean * scale, widened(visit.x), scale).to(visit.x.dtype)
