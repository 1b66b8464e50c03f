"""The outputs that a student has to match, by name. The one that its user most likely reads comes first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tidnorm._core.batches import Batch
from tidnorm._core.errors import InputError
from tidnorm._core.tensors import named_tensors

Reader = Callable[[Any, Batch], dict[str, Tensor]]  # From what a model returned for that batch.

LOGITS, SPAN = "logits", "start_logits, end_logits"
_UNREAD = ("loss", "hidden_states", "attentions", "past_key_values")


def named_outputs(output: Any, batch: Batch = ()) -> dict[str, Tensor]:
    """Every floating-point tensor but losses, caches and inner states, with features on its last axis."""
    found = {}
    for path, tensor in named_tensors(output):
        names = [str(key).lstrip(".") for key in path]
        is_inner = any(name.endswith(_UNREAD) for name in names) or any(
            str(key)[0] == "." for key in path[1:]
        )
        if tensor.is_floating_point() and tensor.ndim and tensor.numel() and not is_inner:
            # A map of features has its channels first.
            tensor = (
                tensor.movedim(1, -1) if tensor.ndim == 4 and tensor.shape[2] == tensor.shape[3] else tensor
            )
            found[".".join(names) or "output"] = tensor if tensor.ndim > 1 else tensor[:, None]
    if not found:
        raise InputError(
            f"The model returned a {type(output).__name__} with nothing to match, such as a loss alone. "
            "Pass batches without labels, or an output_fn that picks its logits or features."
        )
    if {"start_logits", "end_logits"} <= set(found):
        return {SPAN: torch.stack([found.pop("start_logits"), found.pop("end_logits")], -1), **found}
    return {name: found[name] for name in sorted(found, key=lambda name: name != LOGITS)}
