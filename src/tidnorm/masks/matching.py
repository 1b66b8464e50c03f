"""Picks the mask that belongs to a norm's tokens, among the calls around it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from tidnorm.masks import names
from tidnorm.masks.calls import Call
from tidnorm.masks.conventions import DERIVED, IMPLIED, STATED, UNKNOWN, Argument, Mask
from tidnorm.masks.layouts import AS_IT_IS, POOLED, Layout, is_pairwise, layouts, per_token, pooled


class Reading(NamedTuple):
    mask: Mask | None  # None: the rows are other tokens, which have no mask.
    layout: Layout = Layout(0, 1)

    @property
    def about(self) -> str:
        return "every token" if self.mask is None else self.mask.about


class Match(NamedTuple):
    """The readings that fit, the likeliest first. Without any, `misfit` is a mask that should have."""

    readings: list[Reading]
    certain: bool = True
    tokens: Sequence[Argument] = ()  # The model's arguments that these rows may come from.
    misfit: Mask | None = None
    unknown: Mask | None = None


# Whose masks are tried, in this order: a call's own, or those that its finished calls showed.
_SEARCH = [
    (rank, lent)
    for ranks in ((STATED, DERIVED), (UNKNOWN,), (IMPLIED,))
    for lent in (False, True)
    for rank in ranks
]


def match(chain: list[Call], sides: Mapping[str, bool], x: Tensor) -> Match:
    """`sides` says, by the label of each encoder-decoder around the norm, whether it is in the decoder."""
    rows, misfit = x.shape[:-1], None
    towers = [i for i, call in enumerate(chain) if call.scope.takes_no_text and not call.read()[1]]
    chain = chain[: towers[0] + 1] if towers else chain  # One for images or sound, beside one for text.
    sources = _sources(chain[-1], sides, rows)
    for rank, lent in _SEARCH:
        # Labels, which only the outermost call gets, say more than the ids that are made from them.
        for call in chain[::-1] if rank in (UNKNOWN, IMPLIED) else chain:
            side = sides.get(call.scope.label)
            masks = [
                m
                for m in (call.lent() if lent else call.read()[1])
                if m.rank == rank and side in (None, m.is_target)
            ]
            if rank == UNKNOWN:
                fitting = [mask for mask in masks if not lent or layouts(mask.real.shape, rows)]
                if unknown := [mask for mask in fitting if not _is_pattern(mask, rows)]:
                    return Match([], unknown=unknown[0])
            elif readings := _readings(masks, rows):
                sequences = [item for item in _tokens(call, sides) if _may_hold(item.tensor, rows)]
                rival = call.scope.library is None and len(sequences) > _count(readings)
                return _ordered(readings + [Reading(None)] * rival, chain[0], x)._replace(tokens=sources)
            elif masks and misfit is None and not _has_others(call, sides, masks):
                # Padding in ids is left to the checks, but a decoder may be given only labels.
                misfit = masks[0] if rank != IMPLIED or (masks[0].library and side) else None
    return Match([], tokens=sources, misfit=misfit)


def _tokens(call: Call, sides: Mapping[str, bool]) -> list[Argument]:
    """Those of the norm's side. A hand-written model may not name them so."""
    tokens, side = call.read()[0], sides.get(call.scope.label)
    own = [item for item in tokens if side in (None, names.is_target(item.name))]
    return own if own or call.scope.library else tokens


def _sources(root: Call, sides: Mapping[str, bool], rows: Sequence[int]) -> list[Argument]:
    """The arguments in which padding of these rows would be visible."""
    tokens = _tokens(root, sides)
    if root.scope.library == "transformers":
        tokens = [item for item in tokens if not item.tensor.is_floating_point()]
    return [item for item in tokens if _may_hold(item.tensor, rows)] or (tokens if len(rows) > 1 else [])


def match_supplied(chain: list[Call], given: Tensor | None, x: Tensor) -> Match:
    """The user's mask is (batch, time), or has a flag for each row."""
    if given is None:
        return Match([Reading(None)])
    rows = x.shape[:-1]
    exact = given.dim() > 2 and given.shape == rows
    real = (given if exact else per_token(given)) != 0
    mask = Mask(STATED, "the supplied mask", Argument("", "", given), real, False, False)
    readings = [Reading(mask, AS_IT_IS)] if exact else _readings([mask], rows)
    stated = [call.scope.time_first for call in chain if call.scope.time_first is not None]
    readings = _in_usual_order(readings, stated[:1] == [True], x)
    return Match(readings, tokens=chain[-1].read()[0], misfit=None if readings else mask)


def _readings(masks: list[Mask], rows: Sequence[int]) -> list[Reading]:
    found = [Reading(mask, layout) for mask in masks for layout in layouts(mask.real.shape, rows)]
    whole = [Reading(m, layout) for m in masks for layout in pooled(m.real.shape, rows, m.rank == IMPLIED)]
    return found or whole


def _count(readings: list[Reading]) -> int:
    return len(
        [reading for i, reading in enumerate(readings) if not i or reading.mask is not readings[i - 1].mask]
    )


def _ordered(readings: list[Reading], call: Call, x: Tensor) -> Match:
    """Sizes may coincide. A library's order of axes is known, as is that which `batch_first` states."""
    mask, layout = readings[0]
    if layout.time == POOLED and _count(readings) > 1:
        return Match([Reading(None)])  # Such a mask could only leave out empty sequences.
    if len(readings) == 1 or mask is None:
        return Match(readings)
    time_first = call.scope.time_first
    stated = mask.library or time_first is False or (time_first is None and layout.time == layout.batch)
    readings, certain = _in_usual_order(readings, bool(time_first), x), stated and _count(readings) == 1
    return Match(readings[:1] if certain and mask.library else readings, certain)


def _in_usual_order(readings: list[Reading], time_first: bool, x: Tensor) -> list[Reading]:
    """Heads are split off the channels, so in memory time comes before them, however they are viewed."""
    usual = [reading for reading in readings if reading.mask and reading.layout.time_first == time_first]
    if len(usual) > 1 and x.stride(usual[1].layout.time) > x.stride(usual[0].layout.time):
        usual = usual[1::-1] + usual[2:]
    return usual + [
        reading for reading in readings if not reading.mask or reading.layout.time_first != time_first
    ]


def _may_hold(tokens: Tensor, rows: Sequence[int]) -> bool:
    """Whether rows of this shape can be that argument's tokens. An image's patches can be any number."""
    shape = tokens.shape
    return len(shape) > 3 or bool([size for size in shape[1:3] if layouts((shape[0], size), rows)])


def _has_others(call: Call, sides: Mapping[str, bool], masks: list[Mask]) -> bool:
    """Whether the call brings sequences that none of its masks is for."""
    if call.scope.library:
        return call.scope.takes_images
    return len(_tokens(call, sides)) > len({mask.about for mask in masks})


def _is_pattern(mask: Mask, rows: Sequence[int]) -> bool:
    """Whether it is the same for all sequences, as a causal mask is, and so cannot tell of padding."""
    tensor = mask.source.tensor
    if tensor.dim() == 2:
        return len(tensor) == tensor.shape[1] and not layouts(tensor.shape, rows)
    return is_pairwise(tensor) and len(tensor) == 1 and rows[0] != 1
