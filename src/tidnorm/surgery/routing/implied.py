"""Padding that no argument shows as a mask: a pad id, filler frames, lengths, or ignored labels.

A rule is guessed from the arguments and from what the model compares them with, and is kept only if trials
show that the model hides the tokens that it calls padding.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tidnorm.surgery.routing import names, trials
from tidnorm.surgery.routing.calls import Call, Path
from tidnorm.surgery.routing.layouts import Rule
from tidnorm.surgery.routing.offers import NONZERO, Meaning, Offer
from tidnorm.surgery.routing.probes import AS_GIVEN, causal_axis, constants, reach

_MOST_FILLERS = 4


@dataclass(eq=False, kw_only=True)
class Implied(Offer):
    """The mask that a rule gives for the tokens at `path`."""

    rule: Rule

    @cached_property
    def mask(self) -> Tensor:
        return self.rule.mask(self.call.tensors)

    @cached_property
    def meaning(self) -> Meaning:
        return Meaning(NONZERO, self.path, AS_GIVEN)

    @property
    def about(self) -> str:
        source, value = self.call.scope.describe(self.rule.source), self.rule.value
        where = "where not" if self.rule.kind == "filler" else "up to the last that is not"
        return source if self.rule.kind == "lengths" else f"{source}, {where} {value}"


def implied_offers(call: Call) -> list[Implied]:
    """The same objects each time, so that the trials serve every norm in the call."""
    if "implied" not in call.memo:
        rules = [rule for path in call.tokens() if (rule := next(_rules(call, path), None))]
        rules += _from_shared_filler(call, rules)
        call.memo["implied"] = [Implied(call, rule.tokens, rule=rule) for rule in rules]
    return call.memo["implied"]


def _rules(call: Call, path: Path) -> Iterator[Rule]:
    tokens = call.tensors[path]
    is_ids = _is_ids(tokens)
    is_frames = tokens.dim() == 3 and tokens.is_floating_point()
    if not (is_ids or is_frames) or tokens.numel() == 0:
        return
    # Hugging Face models take their padding from `attention_mask` alone.
    if call.scope.library != "transformers":
        yield from _from_lengths(call, path)
        if is_ids or call.parent is None:
            yield from _from_fillers(call, path)
    if is_ids:
        yield from _from_labels(call, path)


def _from_lengths(call: Call, path: Path) -> Iterator[Rule]:
    scope, tokens = call.scope, call.tensors[path]
    sources = [
        source
        for source, tensor in call.tensors.items()
        if names.is_lengths(scope.name_of(source)) and tensor.dim() == 1 and not tensor.is_floating_point()
    ]
    for source in sorted(sources, key=lambda other: names.kinship(scope.name_of(other), scope.name_of(path))):
        lengths = call.tensors[source]
        rules = [
            Rule("lengths", path, source, time)
            for time in (1, 0)
            if tokens.shape[1 - time] == len(lengths) and lengths.max() <= tokens.shape[time]
        ]
        alone = len(sources) == len(call.tokens()) == len(rules) == 1
        # That leaves no doubt, also where a convolution lets the padding leak.
        if not (alone and lengths.max() == tokens.shape[rules[0].time]):
            rules = [rule for rule in rules if _lengths_hide(call, rule)]
        if len(rules) == 1:
            yield rules[0]


def _lengths_hide(call: Call, rule: Rule) -> bool:
    """Whether a shorter length hides the token after it from all others, as a prefix's length would not."""
    tokens = call.tensors[rule.tokens]
    full = torch.full_like(call.tensors[rule.source], tokens.shape[rule.time])
    short = full.clone()
    short[-1] = (short[-1] + 1) // 2
    padding = ~rule.mask({rule.tokens: tokens, rule.source: short})
    padding &= padding.cumsum(rule.time) == 1
    hidden, shown = (reach(call, rule.tokens, padding, {rule.source: lengths}) for lengths in (short, full))
    return _is_less(hidden, shown) and max(hidden) <= trials.own_share(padding)


def _from_fillers(call: Call, path: Path) -> Iterator[Rule]:
    tokens = call.tensors[path]
    sizes = (tokens.numel(), tokens.shape[0] * tokens.shape[1])
    fillers = dict.fromkeys(value for size, value in constants(call).compared if size in sizes)
    for filler in list(fillers)[:_MOST_FILLERS]:
        rule = Rule("filler", path, path, value=filler)
        real = rule.mask(call.tensors)
        if not real.any():
            continue
        full = tokens.detach().clone()
        full[~real] = full[real][-1]
        # In a causal model only an early token shows anything. Others may take padding to come last.
        early = tuple(min(1, size - 1) for size in real.shape)
        if any(_filler_hides(call, rule, full, place) for place in (early, (-1, -1))):
            yield rule


def _filler_hides(call: Call, rule: Rule, full: Tensor, place: tuple[int, ...]) -> bool:
    """Whether a filler reaches fewer rows than a token in its place, and yet separates no others."""
    here = torch.zeros(full.shape[:2], dtype=torch.bool, device=full.device)
    here[place] = True
    padded = full.clone()
    padded[place] = rule.value

    def reaches(chosen: Tensor) -> Iterator[list[float]]:
        return (reach(call, rule.tokens, chosen, {rule.tokens: x}, embedded=True) for x in (padded, full))

    if not _is_less(*reaches(here)):
        return False
    across, freely = reaches((here.roll(-1, 0) | here.roll(-1, 1)) & ~here)
    return all(a >= b - trials.own_share(here) for a, b in zip(across, freely, strict=False))


def _from_labels(call: Call, path: Path) -> Iterator[Rule]:
    """In a causal model, the tokens after a sequence's last label cannot change the loss."""
    ids = call.tensors[path]
    for source, labels in call.tensors.items():
        if source == path or labels.shape != ids.shape or not names.is_labels(call.scope.name_of(source)):
            continue
        ignored = constants(call).ignored
        if len(ignored) == 1 and (time := causal_axis(call, path)) is not None:
            yield Rule("up to last", path, source, time, next(iter(ignored)))


def _from_shared_filler(call: Call, rules: list[Rule]) -> list[Rule]:
    """A causal decoder needs no padding mask, so a translator may name its pad id only for the source."""
    fillers = {rule.value for rule in rules if rule.kind == "filler" and _is_ids(call.tensors[rule.tokens])}
    others = [path for path in call.tokens() if all(rule.tokens != path for rule in rules)]
    return [
        Rule("up to last", path, path, time, next(iter(fillers)))
        for path in others
        if len(fillers) == 1 and _is_ids(call.tensors[path]) and (time := causal_axis(call, path)) is not None
    ]


def _is_ids(tokens: Tensor) -> bool:
    return tokens.dim() == 2 and not tokens.is_floating_point()


def _is_less(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and sum(first) < sum(second)
