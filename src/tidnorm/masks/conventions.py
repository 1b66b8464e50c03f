"""The conventions by which an argument states padding. Only names, types and shapes choose among them."""

from typing import NamedTuple

import torch
from torch import Tensor

from tidnorm.masks import names
from tidnorm.masks.layouts import is_pairwise, per_token
from tidnorm.masks.scopes import Scope

IGNORED_LABEL = -100
# How a mask is known, the most trusted first.
STATED, DERIVED, UNKNOWN, IMPLIED = range(4)


class Argument(NamedTuple):
    name: str
    code: str  # How a mask function would reach it.
    tensor: Tensor


class Mask(NamedTuple):
    rank: int
    about: str
    source: Argument
    real: Tensor  # 2-D, True on real tokens. Of an UNKNOWN mask only the shape counts.
    is_target: bool
    library: bool  # A library that documents the convention wrote the code that takes it.


def attended(mask: Tensor) -> Tensor:
    """Hugging Face's `attention_mask`: nonzero on real tokens, or if it is additive, negative on padding."""
    if not mask.is_floating_point():
        return mask != 0
    return torch.where((mask < 0).any() | (mask == 0).all(), mask >= 0, mask > 0)


def tokens_in(scope: Scope, arguments: list[Argument]) -> list[Argument]:
    """The arguments that bring sequences of their own."""
    found: list[Argument] = []
    for argument in arguments:
        name, _, tensor = argument
        is_new = not [other for other in found if other.tensor is tensor]
        if is_new and tensor.dim() >= 2 and tensor.dtype != torch.bool and not names.is_annotation(name):
            found.append(argument)
    return [item for item in found if not (scope.library and item.name.startswith(("memory", "encoder")))]


def masks_in(scope: Scope, arguments: list[Argument]) -> list[Mask]:
    def mask(rank: int, source: Argument, real: Tensor, name: str = "", about: str = "") -> Mask:
        about = f"{about or source.code} of {scope.label}"
        return Mask(
            rank, about, source, real, names.is_target(name or source.name), scope.library is not None
        )

    if scope.padding_idx is not None:
        ids = [argument for argument in arguments if argument.tensor.dim() == 2]
        found = [mask(IMPLIED, a, a.tensor.ne(scope.padding_idx), scope.label, "padding_idx") for a in ids]
        return [item._replace(library=False) for item in found]
    found = []
    for argument in arguments:
        name, _, tensor = argument
        if names.is_lengths(name) and tensor.dim() == 1 and scope.library is None:
            tables = _within_lengths(argument, arguments)
            found += [mask(STATED, argument, real) for real in tables]
            found += [] if tables else [mask(UNKNOWN, argument, tensor[:, None])]
        elif (reading := _read(scope, argument)) is not None:
            found.append(mask(reading[0], argument, reading[1]))
    given = {argument.name: argument for argument in arguments}
    return found + [mask(IMPLIED, *item) for item in _implied(scope, given)]


def _read(scope: Scope, argument: Argument) -> tuple[int, Tensor] | None:
    name, _, mask = argument
    unnamed = scope.library is None and mask.dtype == torch.bool and mask.dim() > 1
    if not mask.dim() or not (scope.may_be_mask(name) or (unnamed and not names.is_selection(name))):
        return None
    if mask.dim() > 4 or (is_pairwise(mask) and mask.shape[-1] != mask.shape[-2]):
        return UNKNOWN, mask.flatten(1)
    if name.endswith("key_padding_mask"):
        return STATED, per_token(mask) == 0
    if name.endswith("attention_mask"):
        documented = mask.dim() == 2 and (scope.is_pretrained or scope.library is None)
        return STATED if documented else DERIVED, attended(per_token(mask))
    # torch's other masks are the same for every sequence, unless they have a third axis.
    return None if scope.library == "torch" and mask.dim() < 3 else (UNKNOWN, per_token(mask))


def _within_lengths(lengths: Argument, arguments: list[Argument]) -> list[Tensor]:
    """A mask for each axis of the measured argument that may be time. The norm's input tells which is."""
    sequences = [argument for argument in arguments if argument.tensor.dim() >= 2]
    sizes, counts = [], lengths.tensor
    for index, (name, _, tensor) in enumerate(sequences):
        for batch in (0, 1) if names.measures(lengths.name, name, index == 0) else ():
            if tensor.shape[batch] == len(counts) and not counts.is_floating_point():
                for size in (tensor.shape[1:], tensor.shape[:1])[batch]:
                    sizes += [] if size in sizes else [size]
    return [torch.arange(size, device=counts.device) < counts[:, None] for size in sizes]


def _implied(scope: Scope, given: dict[str, Argument]) -> list[tuple[Argument, Tensor, str, str]]:
    """What stands for a Hugging Face model's `attention_mask`, on either side, where that is left out."""
    ids, target, labels = (given.get(name) for name in ("input_ids", "decoder_input_ids", "labels"))
    if labels is not None and (labels.tensor.dim() != 2 or labels.tensor.is_floating_point()):
        labels = None
    found, pad = [], scope.pad_token_id
    if scope.is_pretrained and "attention_mask" not in given:
        text = None
        # An id that also opens or ends a text does not tell where the padding is.
        if ids is not None and ids.tensor.dim() == 2 and isinstance(pad, int) and not scope.pad_is_real:
            written = ids.tensor != pad
            text = _up_to_last(written.flip(1)).flip(1) & _up_to_last(written)
            found = [(ids, text, "", "pad_token_id")]
        if scope.is_causal and labels is not None and labels.tensor.shape == (ids or labels).tensor.shape:
            labelled = _up_to_last(labels.tensor != IGNORED_LABEL)
            found = [(labels, labelled if text is None else labelled & text, "", "")]
    if not (scope.is_pretrained and scope.is_two_sided) or "decoder_attention_mask" in given:
        return found
    if labels is not None:
        found.append((labels, _up_to_last(labels.tensor != IGNORED_LABEL), "decoder", ""))
    elif target is not None and isinstance(pad, int):
        first = torch.arange(target.tensor.shape[-1], device=target.tensor.device) == 0  # T5 starts with it.
        found.append((target, _up_to_last((target.tensor != pad) | first), "", "pad_token_id"))
    elif (own := given.get("attention_mask")) and not [name for name in given if name.startswith("decoder")]:
        found.append((own, attended(per_token(own.tensor)), "decoder", ""))  # It reads the input, shifted.
    return found


def _up_to_last(marked: Tensor) -> Tensor:
    return marked.flip(1).cumsum(1).flip(1) > 0
