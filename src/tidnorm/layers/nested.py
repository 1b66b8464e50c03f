"""A norm on a nested tensor, whose sequences have their own lengths and no padding."""

from typing import Any

import torch
from torch import Tensor

from tidnorm._core.errors import InputError


def on_tokens(norm: Any, x: Any, mask: Tensor | None) -> Tensor:
    """Normalise the tokens of all sequences as one batch, and nest them as they were."""
    if mask is not None or norm.channels_first:
        raise InputError(f"{norm.name} takes a nested tensor only with its channels last, and with no mask.")
    jagged = x.layout == torch.jagged
    rows = x.values() if jagged else torch.cat([part.flatten(0, -2) for part in x.unbind()])
    real = torch.ones(rows.shape[:-1], dtype=torch.bool, device=rows.device)
    if not jagged:
        parts = zip(
            norm.forward(rows, real).split([p.shape[:-1].numel() for p in x.unbind()]),
            x.unbind(),
            strict=True,
        )
        return torch.nested.as_nested_tensor([part.view_as(like) for part, like in parts])
    axis = next(axis for axis, size in enumerate(x.shape) if not isinstance(size, int))
    if (lengths := x.lengths()) is not None:  # A view of a padded batch.
        places, starts = torch.arange(rows.shape[axis - 1], device=rows.device), x.offsets()[:-1, None]
        real.movedim(axis - 1, -1).copy_(((places >= starts) & (places < starts + lengths[:, None])).any(0))
    return torch.nested.nested_tensor_from_jagged(norm.forward(rows, real), x.offsets(), lengths, axis)
