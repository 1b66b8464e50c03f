"""When a match cannot be trusted."""

from typing import NamedTuple

from torch import Tensor

from tidnorm.masks.conventions import IMPLIED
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
