"""The user's batches, divided into held-out ones and a repeatable order for training."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from tidnorm.batches import Batch, arguments
from tidnorm.errors import InputError
from tidnorm.surgery.distill import sequences
from tidnorm.surgery.distill.odd import OddInputs
from tidnorm.surgery.distill.recipe import Recipe

_MAX_BYTES = 2**32
_SIGNATURE = 256
_HELD_OUT_SHARE = 0.1
_HELD_OUT_TOKENS = 6000
_CHECK_BATCH_TOKENS, _CALIBRATION_BATCH_TOKENS = 256, 384  # Both gain from many lengths.
_OPENINGS_PER_TOKEN = 0.2


class Feed:
    """Reads as many batches as the run can use, once. Their order does not matter.

    Right-padded token ids for a Hugging Face model are packed anew by length. Any other batch stays as it
    is, and makes one step.
    """

    def __init__(self, model: nn.Module, batches: Iterable[Batch], steps: int, recipe: Recipe) -> None:
        self._model, self._recipe = model, recipe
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
        self.odd = OddInputs(model, ids) if ids else None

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
        batches = [*whole, *(sequences.pad(group, sequences.padding_id(self._model)) for group in groups)]
        rng.shuffle(batches)
        return batches

    def _read(self, batches: Iterable[Batch], steps: int) -> None:
        if isinstance(batches, Tensor | Mapping | str):
            raise InputError(
                f"batches is one {type(batches).__name__}. Pass a list or a DataLoader of batches."
            )
        model = self._model
        repackable = sequences.takes_token_ids(model) and not sequences.is_encoder_decoder(model)
        steps_read = size = 0.0
        for batch in batches:
            if repackable and (rows := sequences.unpack(batch)) is not None:
                self._sequences.update((_digest(row), row) for row in rows)
                steps_read += sum(len(row["input_ids"]) for row in rows) / self._recipe.step_tokens
            else:
                kept = _inputs(model, batch)
                self._whole[_digest(kept)] = kept
                steps_read += 1
                size += sum(leaf.nbytes for leaf in tree_leaves(kept) if isinstance(leaf, Tensor))
            if steps_read >= max(steps * (1 + _HELD_OUT_SHARE), 64) or size >= _MAX_BYTES:
                return

    def _some_token_ids(self) -> list[Tensor]:
        """Sequences to make odd inputs from, if the model needs nothing else."""
        ids = [row["input_ids"] for row in _in_order(self._sequences)]
        if sequences.takes_token_ids(self._model):
            for batch in _in_order(self._whole):
                if isinstance(batch, Mapping) and isinstance(rows := batch.get("input_ids"), Tensor):
                    real = batch.get("attention_mask", torch.ones_like(rows)) != 0
                    if rows.ndim == 2 and real.shape == rows.shape and _only_integers(batch):
                        ids += [row[keep] for row, keep in zip(rows, real, strict=True) if keep.any()]
        return ids[:5000]


def _inputs(model: Any, batch: Batch) -> Batch:
    """A copy on the CPU, without the labels that would make a Hugging Face model compute its loss."""
    args, kwargs = tree_map_only(
        Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), arguments(batch)
    )
    decoder_reads_labels = sequences.is_encoder_decoder(model) and "decoder_input_ids" not in kwargs
    if hasattr(model, "main_input_name") and not decoder_reads_labels:
        kwargs.pop("labels", None)
    if any(isinstance(leaf, Tensor) and leaf.isnan().any() for leaf in tree_leaves((args, kwargs))):
        raise InputError("A batch holds a NaN. Leave it out, or if that is padding, fill it with zeros.")
    return kwargs or args


def _only_integers(batch: Batch) -> bool:
    return not any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in tree_leaves(batch))


def _digest(batch: Batch) -> bytes:
    digest = hashlib.blake2b(digest_size=8)
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Tensor):
            digest.update(leaf.contiguous().view(-1).view(torch.uint8).numpy().data)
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
