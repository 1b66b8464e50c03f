"""Running or copying a model without leaving a trace in it."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core.internals import compiler_loaded, table
from tidnorm._core.models import device_of, unwrap
from tidnorm._core.tensors import named_tensors

_KEPT_DEPTH = 4  # Reaches into a cache, but not through a trainer into its data.


@contextmanager
def isolated(model: nn.Module) -> Iterator[ExitStack]:
    """Eval mode, no gradients, no compiler. Modes, buffers and the random state come back afterwards.

    Yields the stack that undoes all this, for the caller's own changes.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # What is made in it is unusable outside it.
        stack.enter_context(torch.no_grad())
        stack.enter_context(same_draws(model))
        if compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The fused path of torch's encoder drops the padding, and computes its norms without calling them.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        spares = {id(b): b.detach().clone() for b in model.buffers() if not nn.parameter.is_lazy(b)}
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if "_original_forward" in (state := vars(module)):  # Accelerate's mixed precision.
                stack.callback(state.update, {key: state[key] for key in ("forward", "_original_forward")})
                state["forward"] = state.pop("_original_forward")
            # Counters and quantisation observers write to their buffers in eval mode too.
            if type(buffers := table(module, "buffers")) is dict and buffers:
                stack.callback(buffers.update, dict(buffers))
                buffers.update({name: spares.get(id(buffer), buffer) for name, buffer in buffers.items()})
        model.eval()
        yield stack


def same_draws(model: nn.Module) -> AbstractContextManager[Any]:
    """Puts the random state back, since a model may draw from it even in eval mode."""
    device = device_of(model)
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def override(stack: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute until the stack closes."""
    state = vars(owner)
    if name in state:
        stack.callback(state.__setitem__, name, state[name])
    else:
        stack.callback(state.pop, name)
    state[name] = value


def copy_of(model: nn.Module) -> nn.Module:
    """An eval-mode copy, without the wrappers of training."""
    model = unwrap(model)
    # A process group cannot be copied, nor can a tensor with a history, such as kept attention weights.
    groups = (getattr(module, "process_group", None) for module in model.modules())
    shared: dict[int, Any] = {id(group): group for group in groups if "ProcessGroup" in type(group).__name__}
    with isolated(model):
        shared |= {id(tensor): tensor.detach() for _, tensor in kept_tensors(model) if not tensor.is_leaf}
        return copy.deepcopy(model, shared)


def kept_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors that each module holds, other than through its parameters and its children."""
    seen: set[int] = set()
    for name, module in model.named_modules():
        own = [item for item in list(vars(module).values()) if item is not table(module, "parameters")]
        for item in own:
            yield from ((name, tensor) for _, tensor in named_tensors(item, _KEPT_DEPTH, seen))
