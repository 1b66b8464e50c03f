"""Find a batch's padding from the batch alone, since stock norms are never told about it."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

# True on real tokens and shaped (batch, time), by the name of the argument that each came from.
Masks = dict[str, Tensor]

_IGNORED_LABEL = -100


def is_target(name: str) -> bool:
    """Whether an argument or a layer belongs to the decoder's side of an encoder-decoder."""
    return _mentions(name, "decoder", "tgt", "trg", "target")


def is_content(name: str, tensor: Tensor) -> bool:
    """Whether an argument holds the data itself, rather than describing its layout."""
    layout = _mentions(name, "mask", "pad", "valid", "type", "segment", "position")
    return tensor.ndim > 1 and tensor.dtype != torch.bool and (not layout or _mentions(name, "padded"))


def find_masks(tensors: Mapping[str, Tensor], pad_ids: Collection[int]) -> Masks:
    """Masks and lengths if the batch has them, else runs of one filler at the ends of its sequences."""
    stated: Masks = {}
    for name, tensor in tensors.items():
        if _mentions(name, "masked", "special", "global", "head", "loss", "label", "cls"):
            continue  # These masks choose among real tokens.
        if tensor.dtype == torch.bool or _mentions(name, "mask", "pad", "valid"):
            mask = _from_mask(name, tensor)
        else:
            mask = _from_lengths(tensor, tensors) if "len" in name.lower() else None
        if mask is not None:
            stated[name] = mask
    sides = {is_target(name) for name in stated}
    implied = {
        name: mask
        for name, tensor in tensors.items()
        if is_target(name) not in sides
        and is_content(name, tensor)
        and (mask := _from_filler(tensor, pad_ids)) is not None
    }
    return stated | implied


def fit(mask: Tensor, shape: torch.Size, sequence_first: bool) -> Tensor | None:
    """Lay a (batch, time) mask over tokens of this shape, which leaves out the channels."""
    turned = mask.T if sequence_first else mask
    if len(shape) == 1:
        return turned.flatten() if mask.numel() == shape[0] else None
    for candidate in (turned, turned.T):
        if shape[:2] == candidate.shape:
            return candidate.reshape(*shape[:2], *[1] * (len(shape) - 2)).expand(shape)
    if shape[0] == mask.shape[0] and shape[-1] == mask.shape[1]:
        return mask.reshape(shape[0], *[1] * (len(shape) - 2), shape[-1]).expand(shape)
    return None


def fit_strided(mask: Tensor, shape: torch.Size) -> Tensor | None:
    """The same for tokens that a convolution or pooling has thinned out along time."""
    if len(shape) < 2 or shape[0] != mask.shape[0] or not 1 < shape[1] < mask.shape[1]:
        return None
    kept = torch.arange(shape[1], device=mask.device) * mask.shape[1] // shape[1]
    return fit(mask[:, kept], shape, sequence_first=False)


def _mentions(name: str, *words: str) -> bool:
    return any(word in name.lower() for word in words)


def _is_padded_at_an_end(real: Tensor) -> bool:
    steps = real.to(torch.int8).diff(dim=1)
    return bool((steps <= 0).all() or (steps >= 0).all())


def _from_mask(name: str, tensor: Tensor) -> Tensor | None:
    if tensor.ndim < 2 or sum(size > 1 for size in tensor.shape[1:]) != 1:
        return None
    table = tensor.flatten(1)
    values = table.unique()
    if len(values) > 2 or (len(table) == table.shape[1] and _is_causal(name, table)):
        return None
    if name.endswith("attention_mask") and values[0] >= 0 and values[-1] > 0:
        return table > 0
    if len(table) == 1 and name.endswith("padding_mask"):
        return table == 0
    # Conventions differ on True and False, but every sequence starts or ends with a real token.
    for rows in (table, table.T):
        for column in (rows[:, :1], rows[:, -1:]):
            if (column == column[0]).all() and _is_padded_at_an_end(real := rows == column):
                return real
    # Holes inside the sequences leave only the name to go by.
    if table.dtype == torch.bool and _mentions(name, "mask", "pad", "valid"):
        return ~table if _mentions(name, "pad") else table
    return None


def _is_causal(name: str, square: Tensor) -> bool:
    lower = torch.ones_like(square, dtype=torch.bool).tril()
    return "pad" not in name and name != "attention_mask" and torch.equal(square == square[0, 0], lower)


def _from_lengths(lengths: Tensor, tensors: Mapping[str, Tensor]) -> Tensor | None:
    if lengths.ndim != 1 or lengths.is_floating_point() or not len(lengths):
        return None
    longest = int(lengths.max())
    sizes = [
        size
        for tensor in tensors.values()
        if tensor.ndim > 1 and len(tensor) == len(lengths)
        for size in tensor.shape[1:]
        if size >= longest
    ]
    return torch.arange(min(sizes), device=lengths.device) < lengths[:, None] if sizes else None


def _from_filler(tensor: Tensor, pad_ids: Collection[int]) -> Tensor | None:
    if not tensor.numel():
        return None
    if tensor.ndim == 2 and not tensor.is_floating_point():
        ends = (*pad_ids, _IGNORED_LABEL, int(tensor[:, -1].mode().values), int(tensor[:, 0].mode().values))
        candidates = [(tensor != filler, filler in pad_ids or filler == _IGNORED_LABEL) for filler in ends]
    elif tensor.ndim == 3 and tensor.is_floating_point():
        # Time is either axis: (batch, time, features) or (batch, channels, time).
        candidates = [(tensor.ne(0).any(axis), False) for axis in (2, 1)]
    else:
        return None
    for real, known in candidates:
        # A filler that nothing vouches for must repeat, or a closing token would pass for it.
        longest_run = int((~real).sum(1).max())
        if longest_run >= (1 if known else 3) and real.any(1).all() and _is_padded_at_an_end(real):
            return real
    return None if tensor.is_floating_point() else torch.ones_like(tensor, dtype=torch.bool)
