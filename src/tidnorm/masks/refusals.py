"""When a match cannot be trusted, and the line that the user adds to settle it."""

from typing import NamedTuple

import torch
from torch import Tensor

from tidnorm._core.batches import by_name
from tidnorm.masks import checks
from tidnorm.masks.calls import Call
from tidnorm.masks.conventions import IMPLIED, Mask
from tidnorm.masks.layouts import POOLED
from tidnorm.masks.matching import Match, Reading


class Doubt(NamedTuple):
    """A check to run, and what is wrong if it fails."""

    check: str
    tensors: list[Tensor]
    cause: str
    argument: str = ""


def doubts(matched: Match, reading: Reading, reals: list[Tensor]) -> list[Doubt]:
    """`reals` holds what each reading gives, if nothing tells which is right."""
    mask, found = reading.mask, []
    if len(reals) > 1 and mask is not None:
        cause = f"cannot tell whether and how {mask.about} lies over its input, because their sizes coincide"
        found.append(Doubt("differ", reals, cause, mask.source.code))
    # Beside a mask, the padding of one of several sequences may be another mask's.
    own = not matched.readings or (len(matched.tokens) == 1 and mask and reading.layout.time != POOLED)
    for _, code, tokens in matched.tokens if own else ():
        if mask is None or mask.rank == IMPLIED:
            cause = f"has no mask for the padding in {code}"
            found.append(Doubt("unaccounted", [tokens] + ([] if mask is None else [mask.real]), cause, code))
        elif not mask.library:
            cause = f"follows {mask.about}, but the padding in {code} does not agree with that"
            source = [mask.source.tensor] if mask.source.code else []
            found.append(Doubt("contradicted", [tokens, mask.real, *source], cause, code))
    return found


def way_out(root: Call, expression: str, argument: str = "") -> str:
    """The line to add, for a model that is called as this one was."""
    keywords = [name for name in root.kwargs if name in argument + expression]
    parameters = ", ".join([*by_name(root.scope.positional, root.args, {}), *keywords, "**_"])
    return (
        "Add this to the call of convert, distill or diagnose, so that it is True on real tokens only:\n"
        f"    mask=lambda {parameters}: {expression}\n"
        "Return None if all are real. tidnorm.set_mask gives such a function to a converted model."
    )


def likely_reading(root: Call, mask: Mask) -> str:
    """The code of a first try, for the user to check."""
    tokens, masks = root.read()
    if torch.compiler.is_dynamo_compiling():
        return "..."
    for name, code, tensor in [own.source for own in masks if own.source.tensor is mask.source.tensor]:
        if tensor.dim() > 1 and ("pad" in name or (tensor.is_floating_point() and not (tensor > 0).any())):
            return f"{code} == 0"
        if tensor.dim() > 1:
            return code if tensor.dtype == torch.bool else f"{code} != 0"
    visible = (found.format(code) for _, code, tensor in tokens if (found := checks.unaccounted(1, tensor)))
    return next(visible, "...")
