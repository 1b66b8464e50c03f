"""The user's batches, divided into held-out ones and a repeatable order for training."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch, arguments, check_iterable
from tidnorm._core.errors import InputError
from tidnorm._core.huggingface import models as huggingface
from tidnorm._core.huggingface import tokens as sequences
from tidnorm._core.tensors import map_tensors, tensors_in
from tidnorm.distill.augmentation import Augmentation
from tidnorm.distill.recipe import Recipe

_MAX_BYTES = 2**32
_SIGNATURE = 256
_HELD_OUT_SHARE = 0.1
_HELD_OUT_TOKENS = 6000
_CHECK_BATCH_TOKENS, _CALIBRATION_BATCH_TOKENS = 256, 384  # Both gain from many lengths.
_OPENINGS_PER_TOKEN = 0.2


class Data:
    """Reads as many batches as the run can use, once. Their order does not matter.

    Right-padded token ids for a Hugging Face model are packed anew by length. Any other batch stays as it
    is, and makes one step. So does every batch with `as_given`, since a mask function is written for those.
    """

    def __init__(
        self, model: nn.Module, batches: Iterable[Batch], steps: int, recipe: Recipe, as_given: bool
    ) -> None:
        self._model, self._recipe = model, recipe
        self._takes_ids = huggingface.takes_token_ids(model) and not as_given
        self._sequences: dict[bytes, sequences.Tokens] = {}
        self._whole: dict[bytes, Batch] = {}
        self._read(batches, steps)
        # Two draws from one shuffled set share some of their lowest digests.
        self.signature = [key.hex() for key in sorted([*self._sequences, *self._whole])[:_SIGNATURE]]
        held_sequences = _hold_out(self._sequences, _HELD_OUT_TOKENS, lambda row: len(row["input_ids"]))
        held_whole = _hold_out(self._whole, 8, lambda _: 1)
        self.held_out = self._arrange(held_sequences, held_whole, _CHECK_BATCH_TOKENS, 0)
        if not self.held_out:
            raise InputError(
                "distill needs at least two different batches or sequences, so that one can be held out. "
                "Pass more: a few hundred thousand tokens give the best result."
            )
        ids = self._some_token_ids()
        self.odd = Augmentation(model, ids) if ids else None

    @property
    def steps_per_epoch(self) -> float:
        tokens = sum(len(row["input_ids"]) for row in self._sequences.values())
        return tokens / self._recipe.step_tokens + len(self._whole)

    def calibration(self) -> Iterator[Batch]:
        """One pass in small batches, with many first tokens between them."""
        tokens, owed = _CALIBRATION_BATCH_TOKENS, 0.0
        openings = self.odd.openings(tokens, random.Random("openings")) if self.odd else iter(())
        for batch in self._mixed(self._epoch(-1, tokens), tokens, -1):
            yield batch
            if isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), Tensor):
                owed += _OPENINGS_PER_TOKEN * ids.numel()
            while owed >= tokens:
                owed -= tokens
                yield from islice(openings, 1)

    def training(self, start: int, blend: bool) -> Iterator[Batch]:
        """The batches of every step from `start` on.

        A classifier is sure of most real texts, above all of its own training set. With `blend` they are
        mixed with each other, which brings them near its boundaries.
        """
        tokens, rng = self._recipe.step_tokens, random.Random("blends")
        epochs: Iterable[Any] = (batch for epoch in count() for batch in self._epoch(epoch, tokens))
        if blend and self.odd is not None and not self._whole:
            epochs = map(partial(self.odd.blended, rng=rng), epochs)
        return islice(self._mixed(epochs, tokens, 0), start, None)

    def _mixed(self, batches: Iterable[Batch], tokens: int, seed: int) -> Iterator[Batch]:
        rng = random.Random(f"odd {seed}")
        for number, batch in enumerate(batches, 1):
            yield batch
            if self.odd is not None and number % self._recipe.odd_every == 0:
                yield self.odd.training_batch(tokens, rng)

    def _epoch(self, epoch: int, tokens: int) -> list[Batch]:
        return self._arrange(_in_order(self._sequences), _in_order(self._whole), tokens, epoch)

    def _arrange(
        self, rows: list[sequences.Tokens], whole: list[Batch], tokens: int, seed: int
    ) -> list[Batch]:
        rng = random.Random(f"order {seed}")
        groups = sequences.group(rows, tokens, rng)
        batches = [*whole, *(sequences.pad(group, huggingface.padding_id(self._model)) for group in groups)]
        rng.shuffle(batches)
        return batches

    def _read(self, batches: Iterable[Batch], steps: int) -> None:
        check_iterable(batches)
        model = self._model
        repackable = self._takes_ids and not huggingface.is_encoder_decoder(model)
        steps_read = size = 0.0
        for batch in batches:
            if repackable and (rows := sequences.unpack(batch)) is not None:
                self._sequences.update((_digest(row), row) for row in rows)
                steps_read += sum(len(row["input_ids"]) for row in rows) / self._recipe.step_tokens
            else:
                kept = _inputs(model, batch)
                self._whole[_digest(kept)] = kept
                steps_read += 1
                size += sum(tensor.nbytes for tensor in tensors_in(kept))
            if steps_read >= max(steps * (1 + _HELD_OUT_SHARE), 64) or size >= _MAX_BYTES:
                return

    def _some_token_ids(self) -> list[Tensor]:
        """Sequences to make odd inputs from, if the model needs nothing else."""
        ids = [row["input_ids"] for row in _in_order(self._sequences)]
        if self._takes_ids:
            for batch in _in_order(self._whole):
                if isinstance(batch, Mapping) and isinstance(rows := batch.get("input_ids"), Tensor):
                    real = batch.get("attention_mask", torch.ones_like(rows)) != 0
                    if (
                        rows.ndim == 2
                        and real.shape == rows.shape
                        and not any(map(torch.is_floating_point, tensors_in(batch)))
                    ):
                        ids += [row[keep] for row, keep in zip(rows, real, strict=True) if keep.any()]
        return ids[:5000]


def _inputs(model: Any, batch: Batch) -> Batch:
    """A copy on the CPU, without the labels that would make a Hugging Face model compute its loss."""
    args, kwargs = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), arguments(batch))
    kwargs = huggingface.without_labels(model, kwargs)
    if any(tensor.isnan().any() for tensor in tensors_in((args, kwargs))):
        raise InputError("A batch holds a NaN. Leave it out, or if that is padding, fill it with zeros.")
    return kwargs or args


def _digest(batch: Batch) -> bytes:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in tensors_in(batch):
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _in_order(items: dict[bytes, Any]) -> list[Any]:
    return [items[key] for key in sorted(items)]


def _hold_out(items: dict[bytes, Any], limit: int, size: Any) -> list[Any]:
    """Remove the items of lowest digest: the same ones in any order, and never a twin of one that stays."""
    held = []
    for key in sorted(items)[: max(1, int(len(items) * _HELD_OUT_SHARE)) if len(items) > 1 else 0]:
        held.append(items.pop(key))
        limit -= size(held[-1])
        if limit <= 0:
            break
    return held
