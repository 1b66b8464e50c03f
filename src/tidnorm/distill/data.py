"""The examples, divided into held-out ones and a repeatable order for training."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch
from tidnorm._core.errors import InputError
from tidnorm._core.huggingface import answers
from tidnorm._core.huggingface import models as huggingface
from tidnorm._core.huggingface import tokens as sequences
from tidnorm._core.tensors import tensors_in
from tidnorm.distill.examples import Examples
from tidnorm.distill.modalities.base import Augmentation
from tidnorm.distill.modalities.signals import Example, stacked
from tidnorm.distill.modalities.text import Texts
from tidnorm.distill.recipe import Recipe

_SIGNATURE, _FEWEST_STEPS_READ = 256, 64
_HELD_OUT_SHARE = 0.1
_HELD_OUT_TOKENS, _HELD_OUT_EXAMPLES, _HELD_OUT_BATCHES = 6000, 200, 8
_CHECK_BATCH_TOKENS, _CALIBRATION_BATCH_TOKENS = 256, 384  # Both gain from many lengths.
_OPENINGS_PER_TOKEN = 0.2
_MOST_TEXTS = 5000  # To make odd ones from.


class _Part(NamedTuple):
    sequences: list[sequences.Tokens]
    signals: list[Example]
    whole: list[Batch]


class Data:
    """Sequences, pictures and speech are packed anew into steps. A whole batch makes one step."""

    def __init__(
        self, model: nn.Module, examples: Examples, batches: Iterable[Batch], steps: int, recipe: Recipe
    ) -> None:
        examples.read(batches, max(steps * (1 + _HELD_OUT_SHARE), _FEWEST_STEPS_READ), recipe.step_tokens)
        self._model, self._recipe = model, recipe
        self._tokens_each = examples.form.tokens_each if examples.form else 1
        self._answers: dict[int, Tensor] = {}
        # Two draws from one shuffled set share some of their lowest digests.
        self.signature = [key.hex() for key in sorted(examples.digests)[:_SIGNATURE]]
        fewest = _HELD_OUT_BATCHES if huggingface.generates(model) else _HELD_OUT_EXAMPLES
        parts = (
            _divided(examples.sequences, _HELD_OUT_TOKENS, fewest, _length),
            _divided(examples.signals, 0, 2 * fewest, lambda _: 1),
            _divided(examples.whole, 0, _HELD_OUT_BATCHES, lambda _: 1),
        )
        self._held, self._trained = (_Part(*side) for side in zip(*parts, strict=True))
        if not any(self._held):
            raise InputError(
                "distill needs at least two different batches or examples, so that one can be held out. "
                "Pass more: a few hundred thousand tokens give the best result."
            )
        self.holds_signals = bool(self._trained.signals)
        self.augmentation = self._augmentation(examples)

    @property
    def steps_per_epoch(self) -> float:
        rows, signals, whole = self._trained
        tokens = sum(map(_length, rows)) + len(signals) * self._tokens_each
        return tokens / self._recipe.step_tokens + len(whole)

    def held_out(self) -> Iterator[Batch]:
        return self._arrange(self._held, _CHECK_BATCH_TOKENS, 0)

    def calibration(self) -> Iterator[Batch]:
        """One pass in small batches, with many first tokens between them."""
        tokens, owed = _CALIBRATION_BATCH_TOKENS, 0.0
        openings = self.augmentation.openings(tokens, random.Random("openings")) if self.augmentation else ()
        for batch in self._mixed(self._arrange(self._trained, tokens, -1), tokens, -1):
            yield batch
            if isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), Tensor):
                owed += _OPENINGS_PER_TOKEN * ids.numel()
            while owed >= tokens:
                owed -= tokens
                yield from islice(openings, 1)

    def training(self, start: int, vary: bool) -> Iterator[Batch]:
        """The batches of every step from `start` on. Pictures and speech are varied even without `vary`."""
        tokens = self._recipe.step_tokens
        epochs = (batch for epoch in count() for batch in self._arrange(self._trained, tokens, epoch))
        varies = (vary or self.holds_signals) and not self._trained.whole
        for step, batch in enumerate(islice(self._mixed(epochs, tokens, 0), start, None), start):
            is_odd = (step + 1) % (self._recipe.odd_every + 1) == 0
            if self.augmentation and varies and not is_odd:
                batch = self.augmentation.varied(batch, random.Random(f"varied {step}"))
            yield batch

    def _mixed(self, batches: Iterable[Batch], tokens: int, seed: int) -> Iterator[Batch]:
        rng = random.Random(f"odd {seed}")
        for number, batch in enumerate(batches, 1):
            yield batch
            if self.augmentation is not None and number % self._recipe.odd_every == 0:
                yield self.augmentation.odd(tokens, rng)

    def _arrange(self, part: _Part, tokens: int, seed: int) -> Iterator[Batch]:
        rows, signals, whole = part
        rng, filler = random.Random(f"order {seed}"), huggingface.padding_id(self._model)
        groups = sequences.group(rows, tokens, rng)
        batches: list[tuple[Callable[[Any], Batch], Any]] = [(self._answered, batch) for batch in whole]
        batches += [(lambda group: sequences.pad(group, filler), group) for group in groups]
        alike, size = defaultdict(list), max(1, round(tokens / self._tokens_each))
        for example in rng.sample(signals, len(signals)):
            alike[tuple((key, tensor.shape) for key, tensor in example.items())].append(example)
        batches += [
            (self._pack, some[i : i + size]) for some in alike.values() for i in range(0, len(some), size)
        ]
        rng.shuffle(batches)
        return (pack(content) for pack, content in batches)

    def _pack(self, examples: list[Example]) -> Batch:
        batch = stacked(examples)
        if not answers.are_missing(self._model, batch):
            return batch.get("", batch)
        return batch | answers.padded(self._model, [self._answer(row, stacked([row]))[0] for row in examples])

    def _answered(self, batch: Batch) -> Batch:
        if not (isinstance(batch, dict) and answers.are_missing(self._model, batch)):
            return batch
        return batch | answers.padded(self._model, list(self._answer(batch, batch)))

    def _answer(self, owner: object, batch: dict[str, Tensor]) -> Tensor:
        """A decoder reads its own output, which may be in another language than the input."""
        if id(owner) not in self._answers:
            self._answers[id(owner)] = answers.greedy(self._model, batch)
        return self._answers[id(owner)]

    def _augmentation(self, examples: Examples) -> Augmentation | None:
        rows, signals, whole = self._trained
        if examples.form is not None:
            return examples.form.kind(examples.form.key, signals, self._tokens_each, self._pack)
        for batch in whole if examples.takes_ids else ():
            if isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), Tensor):
                real = batch.get("attention_mask", torch.ones_like(ids)) != 0
                is_text = not any(map(torch.is_floating_point, tensors_in(batch)))
                if ids.ndim == 2 and real.shape == ids.shape and is_text and len(rows) < _MOST_TEXTS:
                    unpadded = (row[keep] for row, keep in zip(ids, real, strict=True) if keep.any())
                    rows = rows + [{"input_ids": row} for row in unpadded]
        return Texts(self._model, rows[:_MOST_TEXTS]) if rows else None


def _length(row: sequences.Tokens) -> int:
    return len(row["input_ids"])


def _divided(
    items: dict[bytes, Any], tokens: int, examples: int, size: Callable[[Any], int]
) -> tuple[list[Any], list[Any]]:
    """Those of lowest digest, up to so many tokens and examples, and the rest."""
    ordered, held = [items[key] for key in sorted(items)], 0
    most = max(1, int(len(items) * _HELD_OUT_SHARE)) if len(items) > 1 else 0
    while held < most and (tokens > 0 or held < examples):
        tokens, held = tokens - size(ordered[held]), held + 1
    return ordered[:held], ordered[held:]
