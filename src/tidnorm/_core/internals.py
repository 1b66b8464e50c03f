"""Every private API of torch and Triton that tidnorm uses. A missing one has a fallback or a clear error."""

import copy
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tidnorm._core.errors import TidnormError


def private(path: str, purpose: str = "", fallback: Any = None) -> Any:
    """The object at `module:name`. If it is gone, the fallback, or a function that says what needed it."""

    def missing(*_: Any, **__: Any) -> NoReturn:
        raise TidnormError(
            f"torch {torch.__version__} lacks {path.replace(':', '.')}, which tidnorm needs {purpose}. "
            "Upgrade tidnorm, or install an earlier torch."
        )

    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        return fallback or missing


StockBatchNorm: Any = nn.BatchNorm1d.__base__  # The base of all torch's batch norms has no public name.

_CHECKPOINTING = "to follow activation checkpointing"
tree_map_only = private("torch.utils._pytree:tree_map_only", "to copy a batch")
process_group_named = private("torch.distributed.distributed_c10d:_resolve_process_group", "to compile sync")
unwatched = private("torch._C:DisableTorchFunction", "to fold attention")
next_node_number = private("torch._C._autograd:_get_sequence_nr", _CHECKPOINTING)
_running_node = private("torch._C:_current_autograd_node", _CHECKPOINTING)
_graph_task = private("torch._C:_current_graph_task_id", _CHECKPOINTING)
_forward_grad_enabled = private("torch._C:_is_fwd_grad_enabled", _CHECKPOINTING)
has_cpu_bf16 = private("torch.cpu:_is_avx512_bf16_supported", fallback=lambda: False)
current_gpu = private("torch._C:_cuda_getDevice", fallback=torch.cuda.current_device)
_gpu_stream = private(
    "torch._C:_cuda_getCurrentRawStream", fallback=lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
copy_each = private("torch:_foreach_copy_", fallback=lambda *lists: list(map(Tensor.copy_, *lists)))


def compiler_loaded() -> bool:
    """Asking the compiler itself would import it, which takes seconds."""
    return "torch._dynamo" in sys.modules


def recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as activation checkpointing's does."""
    return _graph_task() != -1


def learning() -> bool:
    """Whether a backward pass can follow this forward pass."""
    # Reentrant checkpointing runs its first pass inside an autograd function, where both kinds of
    # differentiation are off. Under `no_grad` only one is.
    return torch.is_grad_enabled() or not (_forward_grad_enabled() or torch.is_inference_mode_enabled())


def running_node_number() -> int | None:
    """Autograd numbers its nodes in the order they are made, which ties a node to the pass that made it."""
    node = _running_node()
    return None if node is None else node._sequence_nr()


def despite_checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Have a side effect, which the compiler forbids inside a checkpoint."""
    if torch.compiler.is_dynamo_compiling():
        allow = getattr(torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
        if allow is not None:
            return allow(function, *args)
    return function(*args)


def direct_apply(function: Any) -> Any:
    """`Function.apply` only adds support for `setup_context` and torch.func, in a tenth of a small call."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def relaunch(kernel: Any, grid: tuple[int, int], gpu: int, *arguments: Any) -> bool:
    """Run a compiled Triton kernel past Triton's dispatch. False if this Triton takes other arguments."""
    try:
        header = _gpu_stream(gpu), kernel.function, kernel.packed_metadata, None, None, None  # No hooks.
        kernel.run(*grid, 1, *header, *arguments)
    except (AttributeError, TypeError):
        return False
    return True


def table(module: nn.Module, name: str) -> dict[Any, Any]:
    """One of the dicts behind a module: its `modules`, `parameters`, `buffers`, or hooks of one kind."""
    try:
        return getattr(module, f"_{name}")
    except AttributeError:
        return private(f"torch.nn:Module._{name}", "to change a model")()


AROUND_HOOKS = "_call_impl"  # The method that runs a module's hooks and its `forward`.


def has_hooks(module: nn.Module) -> bool:
    return bool(getattr(module, "_forward_hooks", True) or getattr(module, "_forward_pre_hooks", True))


def with_tensors(module: nn.Module, parameters: dict[str, Tensor]) -> nn.Module:
    """A shallow copy with these parameters, and buffers of its own."""
    twin, buffers = copy.copy(module), copy.deepcopy(table(module, "buffers"))
    vars(twin).update(_parameters=table(module, "parameters") | parameters, _buffers=buffers)
    return twin


def base_of(view: Tensor) -> Tensor | None:
    return getattr(view, "_base", None)


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module inside what `torch.compile` returned."""
    return table(module, "modules").get("_orig_mod")


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made it."""
    return getattr(module, "_is_replica", False)


def is_sharded(model: nn.Module) -> bool:
    marks = ("_get_fsdp_state", "_fsdp_wrapped_module", "ds_grads_remaining")  # FSDP2, FSDP, ZeRO-3
    split = any(type(parameter).__name__ in ("DTensor", "FlatParameter") for parameter in model.parameters())
    return split or any(hasattr(module, mark) for module in model.modules() for mark in marks)
