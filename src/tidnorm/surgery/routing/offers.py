"""The arguments of a call that may be its padding mask, and how to read them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from tidnorm.surgery.routing import names, trials
from tidnorm.surgery.routing.calls import Call, Path
from tidnorm.surgery.routing.layouts import Layout, Reading, is_pairwise, layouts, per_token, read

NONZERO, ZERO = Reading("unequal"), Reading("equal")
Pattern = Literal["sorted", "mixed", "early"]  # Which tokens a trial hides: see `Offer._test_mask`.


@dataclass(frozen=True)
class Meaning:
    reading: Reading
    tokens: Path | None  # The argument whose tokens the mask describes.
    layout: Layout | None  # How it lies in that argument, if that is certain.


@dataclass(eq=False)
class Offer:
    call: Call
    path: Path
    stated: Reading | None = None  # Known where a library documents it.

    @property
    def name(self) -> str:
        return self.call.scope.name_of(self.path)

    @property
    def about(self) -> str:
        return self.call.scope.describe(self.path)

    @cached_property
    def mask(self) -> Tensor:
        return self.call.tensors[self.path]

    @property
    def shape(self) -> torch.Size:
        return per_token(self.mask).shape

    @property
    def hides_no_token(self) -> bool:
        """Whether it only keeps some tokens from others, as the mask of shifted windows does."""
        return is_pairwise(self.mask) and len(per_token(self.mask).unique()) == 1

    @cached_property
    def partners(self) -> list[tuple[Path, list[Layout]]]:
        """The arguments that the mask fits, the likeliest first."""
        call = self.call
        paths = sorted(call.tokens(), key=lambda path: names.kinship(self.name, call.scope.name_of(path)))
        fitting = [(path, token_layouts(self.shape, call.tensors[path])) for path in paths]
        return [(path, found) for path, found in fitting if found]

    @cached_property
    def is_pattern(self) -> bool:
        """Whether it says who attends to whom in all sequences alike, as a causal mask does."""
        mask = self.mask
        if self.stated is not None or names.mentions_padding(self.name):
            return False
        if is_pairwise(mask):
            return len(mask) == 1 and not self.partners
        if mask.dim() != 2 or len(mask) != mask.shape[1]:
            return False
        lower = torch.ones_like(mask, dtype=torch.bool).tril()
        causal = len(mask) > 1 and torch.equal(mask == mask[0, 0], lower)
        if not (causal and self.partners):
            return not self.partners
        # With as many sequences as positions, it could also be padding to the lengths 1, 2, 3, ...
        if any(names.mentions_padding(other.name) for other in offers_of(self.call)):
            return True
        return not any(self._hides_padding(meaning, "mixed") for meaning in self._confirmed)

    @cached_property
    def meaning(self) -> Meaning | None:
        """None if there is no telling which values mark real tokens."""
        if self.stated is None and self._confirmed:
            tokens = self._confirmed[0].tokens
            readings = {meaning.reading for meaning in self._confirmed}
            found = {meaning.layout for meaning in self._confirmed}
            reading = readings.pop() if len(readings) == 1 else self._reading_by_values()
            return reading and Meaning(reading, tokens, found.pop() if len(found) == 1 else None)
        reading = self.stated or self._reading_by_values()
        if reading is None or not self.partners:
            return reading and Meaning(reading, None, None)
        tokens, options = self.partners[0]
        return Meaning(reading, tokens, options[0] if len(options) == 1 else self._documented_layout())

    def _documented_layout(self) -> Layout | None:
        if self.call.scope.library == "transformers":
            return Layout(0, 1)
        if self.call.scope.library == "torch":
            return Layout(1, 0) if is_sequence_first(self.call) else Layout(0, 1)
        return None

    @cached_property
    def _confirmed(self) -> list[Meaning]:
        """Padding is what the other tokens cannot see. These meanings pass that test."""
        passed = [found for partner in self.partners if (found := self._confirmed_for(*partner))]
        if len(passed) > 1:
            # Causal tokens pass with any mask that hides their end, but only their own hides an early one.
            passed = [found for found in passed if self._hides_padding(found[0], "early")] or passed
        return passed[0] if passed else []

    def _confirmed_for(self, tokens: Path, options: list[Layout]) -> list[Meaning]:
        meanings = [Meaning(reading, tokens, layout) for reading, layout in product((NONZERO, ZERO), options)]
        passed = [meaning for meaning in meanings if self._hides_padding(meaning, "sorted")]
        if len(passed) > 1:
            # Sorted lengths look much like padding from either axis.
            return [meaning for meaning in passed if self._hides_padding(meaning, "mixed")] or passed
        return passed

    def _hides_padding(self, meaning: Meaning, pattern: Pattern) -> bool:
        path = meaning.tokens
        assert path is not None
        mask = self._test_mask(meaning.reading, pattern)
        real, tokens = read(mask, meaning.reading), self.call.tensors[path]
        if real.all() or not real.any():
            return False
        if tokens.is_floating_point():
            tokens = tokens.detach().nan_to_num(0, 0, 0)
        before = trials.observe(self.call, {self.path: mask, path: tokens})

        def spreads(chosen: Tensor) -> bool | None:
            changed = trials.disturb(tokens, chosen, meaning.layout)
            after = before and trials.observe(self.call, {self.path: mask, path: changed})
            if before is None or after is None:
                return None
            return max(trials.moved_shares(before, after), default=0.0) > trials.own_share(chosen)

        padding = ~real
        if pattern == "mixed" and len(real) == real.shape[1] and (padding & real.T).any():
            # The sharpest test of the axes: one token that is padding only if they are the right way round.
            padding = padding & real.T
            padding &= padding.flatten().cumsum(0).view_as(real) == 1
        return spreads(padding) is False and (pattern == "early" or spreads(real) is True)

    def _test_mask(self, reading: Reading, pattern: Pattern) -> Tensor:
        """The mask itself, or where that would show nothing, one that pads sequences to several lengths."""
        mask, table = self.mask, per_token(self.mask)
        count, length = table.shape
        pairwise, ordered = is_pairwise(mask), pattern == "sorted"
        if ordered and len(table.unique()) > 1 and (pairwise or count != length):
            return mask
        index = torch.arange(count)
        missing = (index + 1) // 2 + int(count == 1) if ordered else index % 2 * (length // 2 + 1)
        lengths = (length - missing).clamp(min=1)
        real = (torch.arange(length) < lengths[:, None]).to(mask.device)
        if pattern == "early":
            real = torch.ones_like(real)
            real[min(1, count - 1), min(1, length - 1)] = False
        additive = mask.is_floating_point() and not (mask > 0).any()
        shown, hidden = (1, 0) if reading == NONZERO else (0, -1e4 if additive else 1)
        if pairwise or mask.numel() != real.numel():
            return mask.masked_fill(~real.reshape(count, *[1] * (mask.dim() - 2), length), hidden)
        return torch.where(real, shown, hidden).to(mask.dtype).reshape(mask.shape)

    def _reading_by_values(self) -> Reading | None:
        """For a model that padding leaks into: sequences are padded at one end, and the longest is full."""
        marked = per_token(self.mask) != 0
        if self.mask.is_floating_point() and (self.mask < 0).any():
            return ZERO if (self.mask <= 0).all() and not marked.all() else None
        if not any((marked.diff(dim=axis).sum(axis) <= 1).all() for axis in (0, 1)):
            return None
        ends = {bool(column[0]) for column in (marked[:, 0], marked[:, -1]) if (column == column[0]).all()}
        customary = self.name.endswith(("key_padding_mask", "attention_mask"))
        if len(ends) == 1 and not (customary and len(marked.unique()) == 1):
            return NONZERO if ends.pop() else ZERO
        if customary:
            return ZERO if names.mentions_padding(self.name) else NONZERO
        return None


def token_layouts(mask: torch.Size, tokens: Tensor) -> list[Layout]:
    """How a mask may lie in an argument. Time comes last only if the features cannot."""
    usual = layouts(mask, tokens.shape[:2]) or layouts(mask, tokens.shape)
    return [layout for layout in usual if layout.first != layout.second]


def is_sequence_first(call: Call) -> bool:
    return any(getattr(module, "batch_first", True) is False for module in call.module.modules())


def offers_of(call: Call) -> list[Offer]:
    """The same objects each time, so that a trial serves every norm in the call."""
    if "offers" not in call.memo:
        call.memo["offers"] = _find_offers(call)
    return call.memo["offers"]


def _find_offers(call: Call) -> list[Offer]:
    scope = call.scope
    if scope.padding_index is not None:
        reading = Reading("unequal", scope.padding_index)
        return [Offer(call, path, reading) for path, ids in call.tensors.items() if ids.dim() == 2]
    readable = {path: mask for path, mask in call.tensors.items() if _is_readable(mask)}
    named = [path for path in readable if scope.may_be_mask(scope.name_of(path))]
    if scope.library == "torch":
        return [Offer(call, path, ZERO) for path in named]
    if scope.library == "transformers":
        additive = {
            path for path in named if readable[path].dim() == 4 and readable[path].is_floating_point()
        }
        return [Offer(call, path, ZERO if path in additive else NONZERO) for path in named]
    unnamed = [
        path
        for path, mask in readable.items()
        if mask.dim() > 1 and not names.is_other_mask(scope.name_of(path)) and mask.dtype == torch.bool
    ]
    return [Offer(call, path) for path in named or unnamed]


def _is_readable(mask: Tensor) -> bool:
    return 1 <= mask.dim() <= 4 and (not is_pairwise(mask) or mask.shape[-1] == mask.shape[-2])


def unreadable(call: Call) -> Iterator[Path]:
    """The arguments that tell of padding in a form that cannot be laid over a norm's input."""
    scope = call.scope
    for path, tensor in call.tensors.items():
        name = scope.name_of(path)
        if scope.library == "torch":
            found = name.endswith("mask") and "memory" not in name and tensor.dim() == 3
        else:
            lengths = names.is_lengths(name) and tensor.dim() == 1
            found = lengths or (scope.may_be_mask(name) and not _is_readable(tensor))
        if found:
            yield path


def decoder_offers(call: Call) -> list[Offer]:
    """What stands for the mask of a Hugging Face decoder that is given none."""
    given = {call.scope.name_of(path): path for path in call.tensors}
    labels = call.tensors.get(given.get("labels", ()))
    if labels is not None and labels.dim() == 2 and not labels.is_floating_point():
        return [Offer(call, given["labels"], Reading("labelled"))]
    if any(name.startswith("decoder_") for name in given):
        return []
    return offers_of(call)  # The decoder reads the encoder's input, shifted.
