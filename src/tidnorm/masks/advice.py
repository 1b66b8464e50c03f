"""The `mask=` line that an error shows. It may look at values, because the user has the last word."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tidnorm._core.batches import by_name
from tidnorm.masks import checks, names
from tidnorm.masks.calls import Call
from tidnorm.masks.conventions import IMPLIED, UNKNOWN, Argument, Mask
from tidnorm.masks.layouts import per_token


def way_out(root: Call, sides: Mapping[str, bool], seen: str = "...", argument: str = "") -> str:
    """`sides` says which globs are the decoder. `seen` is the code of the mask that `argument` shows."""
    tokens, masks = root.read()
    note = ""
    if torch.compiler.is_dynamo_compiling():
        code = seen if len(tokens) == 1 else "..."
        note = " Where the line has `...`, a step without torch.compile may fill that in."
    elif sides:
        entries = [f"{glob!r}: {_of_side(tokens, masks, side)}" for glob, side in sides.items()]
        code = "{" + ", ".join(entries) + "}"
    else:
        found = _readings(tokens, masks) if seen == "..." else [seen]
        code = found[0] if len(found) == 1 else "..."
    keywords = [name for name in root.kwargs if name in argument + code]
    parameters = ", ".join([*by_name(root.scope.positional, root.args, {}), *keywords, "**_"])
    return (
        "Add this to the call of convert, distill or diagnose, and see that it is True on real tokens only:\n"
        f"    mask=lambda {parameters}: {code}\n"
        "Return None if all are real, or a dict from globs on layer names for several masks. "
        f"tidnorm.set_mask gives such a function to a converted model.{note}"
    )


def _of_side(tokens: list[Argument], masks: list[Mask], is_target: bool) -> str:
    own = [item for item in tokens if names.is_target(item.name) == is_target]
    return [*_readings(own, [mask for mask in masks if mask.is_target == is_target]), "..."][0]


def _readings(tokens: list[Argument], masks: list[Mask]) -> list[str]:
    """The code of each mask among the arguments, or else of the padding that is in sight."""
    given = [_code(mask, tokens) for mask in masks if mask.rank != IMPLIED]
    visible = [found.format(code) for _, code, tensor in tokens if (found := checks.unaccounted(1, tensor))]
    return list(dict.fromkeys(filter(None, given))) or visible


def _code(mask: Mask, tokens: list[Argument]) -> str | None:
    _, code, tensor = mask.source
    if tensor.dim() == 1:
        return None if mask.rank == UNKNOWN or not tokens else _within(mask.source, tokens[0])
    if tensor.dim() == 2 and _is_causal(tensor != 0):
        return None
    if _marks_padding(mask, tokens):
        return f"{code} == 0"
    return code if tensor.dtype == torch.bool else f"{code} != 0"


def _within(lengths: Argument, tokens: Argument) -> str | None:
    """Time is taken to be the shortest axis that holds the lengths, other than the batch."""
    sizes = dict(enumerate(tokens.tensor.shape))
    del sizes[0 if sizes[0] == len(lengths.tensor) else 1]
    if not (fitting := [axis for axis, size in sizes.items() if size >= lengths.tensor.max()]):
        return None
    places = f"torch.arange({tokens.code}.shape[{min(fitting, key=sizes.__getitem__)}])"
    return f"{places} < torch.as_tensor({lengths.code}).cpu().view(-1, 1)"


def _is_causal(table: Tensor) -> bool:
    past = torch.ones_like(table).tril()
    return 1 < len(table) == table.shape[1] and (table.equal(past) or table.equal(~past))


def _marks_padding(mask: Mask, tokens: list[Argument]) -> bool:
    """Whether the mask's nonzero entries are more likely the padding than the real tokens."""
    name, _, tensor = mask.source
    marked = per_token(tensor) != 0
    for filler in (filler for item in tokens for filler, _, _ in checks.fillers(item.tensor)):
        if filler.equal(marked) or filler.equal(~marked):
            return filler.equal(marked)
    has_full, has_empty = bool(marked.all(1).any()), not marked.any(1).all()
    if has_full != has_empty:  # Most batches are as long as their longest sequence.
        return has_empty
    return "pad" in name or bool(tensor.is_floating_point() and (tensor < 0).any())
