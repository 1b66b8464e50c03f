"""Runs a call again on changed arguments, to see what reaches each norm. The model is left as it was."""

import contextvars
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tidnorm.batches import evaluating
from tidnorm.layers import Norm
from tidnorm.surgery.routing import names
from tidnorm.surgery.routing.calls import Call, Path
from tidnorm.surgery.routing.layouts import Layout, spread

_SKETCH_WIDTH = 4
_SEED = 0x7D1D_4E0A  # Not a seed that people use: noise equal to their embedding would only rescale it.
_SHARDING_MARKS = ("_get_fsdp_state", "_fsdp_wrapped_module", "ds_grads_remaining")  # FSDP2, FSDP, ZeRO-3

unwatched = contextvars.ContextVar("unwatched", default=False)


class Observation(NamedTuple):
    inputs: dict[nn.Module, Tensor]  # A few random projections of each row of each norm's input.
    outputs: list[Tensor]


def can_rerun(module: nn.Module) -> bool:
    """A sharded module communicates in its forward pass, so one rank cannot run it alone."""
    return not any(hasattr(inner, mark) for inner in module.modules() for mark in _SHARDING_MARKS)


def apart(function: Callable[[], Any], *, watched: bool) -> Any:
    """Call in a new context, out of sight of whatever collects the real pass's hidden states."""
    context = contextvars.Context()
    context.run(unwatched.set, not watched)
    return context.run(function)


def rerun(call: Call, changes: Mapping[Path, Tensor], see: Callable[[nn.Module, Tensor], None]) -> Any:
    """Run the call in eval mode. Every routed norm shows `see` its input, and acts as a LayerNorm."""
    copies = {id(tensor): tensor.detach().clone() for tensor in call.tensors.values()}
    copies |= {id(call.tensors[path]): tensor.clone() for path, tensor in changes.items()}
    values: dict[Path, Any] = {path: copies[id(tensor)] for path, tensor in call.tensors.items()}
    for path, value in call.arguments.values.items():
        if names.is_cache(call.scope.name_of(path)) and hasattr(value, "update"):
            values[path] = None
    args, kwargs = call.arguments.build(values)
    with _undisturbed(call), _standing_in(call.module, see):
        return call.module.forward(*args, **kwargs)


def observe(call: Call, changes: Mapping[Path, Tensor]) -> Observation | None:
    """What the norms and the caller get with these arguments changed. None if that cannot be run."""
    inputs: dict[nn.Module, Tensor] = {}

    def sketch(norm: nn.Module, x: Tensor) -> None:
        projection = _noise(x.shape[-1], _SKETCH_WIDTH).to(x.device)
        with torch.autocast(x.device.type, enabled=False):
            inputs.setdefault(norm, x.float().nan_to_num(0, 0, 0) @ projection)

    if not can_rerun(call.module):
        return None
    try:
        with torch.no_grad():
            output = apart(partial(rerun, call, changes, sketch), watched=False)
    except Exception:  # The model need not accept the changed arguments.
        return None
    outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return Observation(inputs, [output for output in outputs if output.dim()])


def disturb(tokens: Tensor, chosen: Tensor | None = None, layout: Layout | None = None) -> Tensor:
    """`tokens` with other content where the 2-D mask `chosen` is True, or everywhere."""
    tokens = tokens.detach()
    if tokens.is_floating_point():
        finite = tokens.nan_to_num(0, 0, 0)
        other = finite + (_noise(*tokens.shape).to(tokens.device) * (finite.float().std() + 1)).to(
            tokens.dtype
        )
    else:
        # Only values known to be valid. Special tokens tend to have the lowest and the highest.
        values = tokens.unique()
        middle = len(values) // 2
        other = torch.where(tokens == values[middle], values[middle - 1], values[middle])
    if chosen is None or layout is None:
        return other
    return torch.where(spread(chosen.to(tokens.device), layout, tokens.shape), other, tokens)


def difference(before: Tensor, after: Tensor) -> Tensor:
    """The size of each change that is more than rounding."""
    if before.shape != after.shape:
        return torch.ones_like(before, dtype=torch.float32)
    before, after = before.float().nan_to_num(0, 0, 0), after.float().nan_to_num(0, 0, 0)
    change = (after - before).abs()
    return change * (change > 1e-5 * before.abs().mean())


def moved_shares(before: Observation, after: Observation) -> list[float]:
    """The share of each norm's input, and of each output, that differs."""
    pairs = [(x, after.inputs[norm]) for norm, x in before.inputs.items() if norm in after.inputs]
    pairs += zip(before.outputs, after.outputs, strict=False)
    return [float((difference(*pair) > 0).float().mean()) for pair in pairs if pair[0].numel()]


def own_share(chosen: Tensor) -> float:
    """The most that moves with the chosen tokens if no other token sees them."""
    return float(chosen.float().mean()) * 1.001


def _noise(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(_SEED)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


class _NoCommunication(TorchDispatchMode):
    """The other ranks need not be running the same trial, so a collective must fail rather than wait."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"{func} would communicate between ranks")
        return func(*args, **(kwargs or {}))


@contextmanager
def _undisturbed(call: Call) -> Iterator[None]:
    devices = list({tensor.device for tensor in call.tensors.values() if tensor.device.type != "cpu"})
    with ExitStack() as stack:
        stack.enter_context(evaluating(call.module))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            stack.enter_context(_NoCommunication())
        kind = devices[0].type if devices else "cuda"
        stack.enter_context(torch.random.fork_rng(devices, device_type=kind))
        stack.callback(random.setstate, random.getstate())
        # A weight that autocast cached without its gradient would go on to serve the real pass.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # torch's fused attention drops padded rows, and would show another layout than training does.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextmanager
def _standing_in(model: nn.Module, see: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
    def forward(norm: nn.Module, x: Tensor, mask: Tensor | None = None) -> Tensor:
        axis = 1 if getattr(norm, "channels_first", False) else -1
        tokens = x.movedim(axis, -1)
        see(norm, tokens)
        y, weight = F.layer_norm(tokens, tokens.shape[-1:]), getattr(norm, "weight", None)
        if weight is not None:
            y = y + 0 * weight.to(y.dtype)  # Shows in the graph which inputs depend on this norm.
        return y.movedim(-1, axis).contiguous()

    with ExitStack() as stack:
        for module in model.modules():
            routed = getattr(module, "mask_source", None) is not None
            if routed or isinstance(module, Norm | _BatchNorm):
                state = vars(module)
                overrides: dict[str, Any] = {"_forward_hooks": {}, "_forward_pre_hooks": {}}
                if routed:
                    overrides["forward"] = partial(forward, module)
                for key in overrides:
                    stack.callback(
                        partial(state.update, {key: state[key]}) if key in state else partial(state.pop, key)
                    )
                state.update(overrides)
        yield
