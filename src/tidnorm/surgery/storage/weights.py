"""A model's tensors as safetensors can hold them, with their ties and dtypes kept beside."""

from typing import Any

import torch
from torch import Tensor, nn

from tidnorm.errors import InputError
from tidnorm.surgery.ties import tie, untie_all


def collect(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Each distinct tensor of the state dict, and what else `restore` needs as plain data."""
    tensors: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    names: dict[int, str] = {}
    storages: set[int] = set()
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.is_quantized:
            raise InputError(
                f"{name} is not a plain tensor with values in it, and nothing else is saved without pickle. "
                "Save the model before it is sharded, offloaded or quantised."
            )
        if names.setdefault(id(tensor), name) != name:
            aliases[name] = names[id(tensor)]
            continue
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    # The model rebuilds these itself, but a cast may have rounded them.
    unsaved = {name: buffer for name, buffer in model.named_buffers() if name not in state}
    dtypes = {name: _dtype_name(buffer) for name, buffer in unsaved.items() if buffer.is_floating_point()}
    return tensors, {"aliases": aliases, "buffer_dtypes": dtypes}


def restore(model: nn.Module, tensors: dict[str, Tensor], layout: dict[str, Any]) -> None:
    """Fill the model, with the saved ties and dtypes. Raises ValueError if they are another model's."""
    aliases = layout["aliases"]
    tensors = tensors | {name: tensors[first] for name, first in aliases.items()}
    _require_match(model.state_dict(), tensors)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if any(parameter.is_meta for parameter in parameters.values()):
        raise ValueError("its parameters are on the meta device")
    untie_all(model)
    for name, first in aliases.items():
        if name in parameters:
            tie(model, name, model.get_parameter(first))
    floating = {
        _dtype_name(dtype): dtype for dtype in (torch.half, torch.bfloat16, torch.float, torch.double)
    }
    dtypes = {name: floating.get(dtype) for name, dtype in layout["buffer_dtypes"].items()}
    dtypes |= {name: tensor.dtype for name, tensor in tensors.items()}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        tensor.data = tensor.data.to(dtypes.get(name) or tensor.dtype)
    model.load_state_dict(tensors)


def _dtype_name(item: Tensor | torch.dtype) -> str:
    return str(item.dtype if isinstance(item, Tensor) else item).removeprefix("torch.")


def _require_match(expected: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    for name in sorted(expected.keys() ^ saved.keys()):
        raise ValueError(f"only {'the saved model' if name in saved else 'this one'} has {name}")
    for name, tensor in saved.items():
        if not nn.parameter.is_lazy(expected[name]) and tensor.shape != expected[name].shape:
            raise ValueError(
                f"{name} is {tuple(expected[name].shape)}, but was saved as {tuple(tensor.shape)}"
            )
