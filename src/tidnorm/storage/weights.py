"""A model's tensors as safetensors can hold them, with their ties and dtypes kept beside."""

from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core.errors import InputError
from tidnorm._core.recipes import aliases_in, dtype_name
from tidnorm._core.ties import tie, untie_all


def collect(model: nn.Module) -> dict[str, Tensor]:
    """Each distinct tensor of the state dict, in memory of its own."""
    tensors: dict[str, Tensor] = {}
    storages, aliases = set[int](), aliases_in(model)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.is_quantized:
            raise InputError(
                f"{name} is not a plain tensor with values in it, and nothing else is saved without pickle. "
                "Save the model before it is sharded, offloaded or quantised."
            )
        if name not in aliases:
            storage = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
            storages.add(storage)
    return tensors


def restore(model: nn.Module, tensors: dict[str, Tensor], layout: dict[str, Any]) -> None:
    """Fill the model, with the saved ties and dtypes. Raises ValueError if they are another model's."""
    aliases = layout["aliases"]
    # `save_pretrained` keeps a tied tensor under any one of its names.
    tensors = {first: tensors[name] for name, first in aliases.items() if name in tensors} | tensors
    tensors |= {name: tensors[first] for name, first in aliases.items() if first in tensors}
    tensors = _matched(model.state_dict(), tensors)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if any(parameter.is_meta for parameter in parameters.values()):
        raise ValueError("its parameters are on the meta device")
    untie_all(model)
    for name, first in aliases.items():
        if name in parameters:
            tie(model, name, model.get_parameter(first))
    floating = {dtype_name(dtype): dtype for dtype in (torch.half, torch.bfloat16, torch.float, torch.double)}
    dtypes = {name: floating.get(dtype) for name, dtype in layout["buffer_dtypes"].items()}
    dtypes |= {name: tensor.dtype for name, tensor in tensors.items()}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        tensor.data = tensor.data.to(dtypes.get(name) or tensor.dtype)
    model.load_state_dict(tensors)


def _matched(expected: dict[str, Tensor], saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """The saved tensors, without the leading axis that a guarded `save_pretrained` gives some."""
    if name := min(expected.keys() ^ saved.keys(), default=None):
        raise ValueError(f"only {'the saved model' if name in saved else 'this one'} has {name}")
    matched = {}
    for name, tensor in saved.items():
        shape = tuple(tensor.shape if nn.parameter.is_lazy(expected[name]) else expected[name].shape)
        if tensor.shape not in (shape, (1, *shape)):
            raise ValueError(f"{name} is {shape}, but was saved as {tuple(tensor.shape)}")
        matched[name] = tensor.view(shape)
    return matched
