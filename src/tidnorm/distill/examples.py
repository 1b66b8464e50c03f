"""The user's batches, read once and taken apart into examples where their form is known."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch, arguments, check_iterable, inputs_for
from tidnorm._core.errors import InputError
from tidnorm._core.huggingface import answers
from tidnorm._core.huggingface import models as huggingface
from tidnorm._core.huggingface import tokens as sequences
from tidnorm._core.tensors import map_tensors, tensors_in
from tidnorm.distill.modalities.signals import Example, Pictures, Signals, Speech, stacked

_MAX_BYTES = 2**32
_FEWEST_TOKENS_EACH = 16  # Or a step of tiny pictures would hold hundreds.


class Form(NamedTuple):
    """That of the pictures or the speech. A lone positional argument has an empty `key`."""

    kind: type[Signals]
    key: str
    tokens_each: int


class Examples:
    """Each kind is kept by the digest of its content, so neither order nor twins matter.

    `sequences` holds a Hugging Face model's right-padded ids, `signals` pictures or speech, and `whole`
    any other batch. With `as_given` every batch stays whole, since a mask function is written for those.
    """

    def __init__(self, model: nn.Module, as_given: bool, count_tokens: Callable[[Batch], int]) -> None:
        self._model, self._as_given, self._count_tokens = model, as_given, count_tokens
        self.sequences: dict[bytes, sequences.Tokens] = {}
        self.signals: dict[bytes, Example] = {}
        self.whole: dict[bytes, Batch] = {}
        self.digests: set[bytes] = set()  # Of the sequences, and of the other batches as they came.
        self.form: Form | None = None
        self.takes_ids = huggingface.takes_token_ids(model) and not as_given

    def read(self, batches: Iterable[Batch], steps: float, step_tokens: int) -> None:
        """As far as is needed for so many steps."""
        check_iterable(batches)
        repackable, size = self.takes_ids and not huggingface.is_encoder_decoder(self._model), 0
        for batch in batches:
            if repackable and (rows := sequences.unpack(batch)) is not None:
                found = {_digest(row): row for row in rows}
                self.sequences |= found
                self.digests.update(found)
                steps -= sum(len(row["input_ids"]) for row in rows) / step_tokens
            else:
                kept = _inputs(self._model, batch)
                self.digests.add(digest := _digest(kept))
                size += sum(tensor.nbytes for tensor in tensors_in(kept))
                if (examples := self._as_signals(kept)) and self.form:
                    self.signals |= {_digest(example): example for example in examples}
                    steps -= len(examples) * self.form.tokens_each / step_tokens
                else:
                    self.whole[digest] = kept
                    steps -= 1
            if steps <= 0 or size >= _MAX_BYTES:
                return

    def _as_signals(self, batch: Any) -> list[Example]:
        named = batch if isinstance(batch, dict) else {"": batch[0]} if len(batch) == 1 else {}
        if self._as_given or not all(isinstance(item, Tensor) and item.ndim for item in named.values()):
            return []
        floating = [key for key, tensor in named.items() if tensor.is_floating_point()]
        if len(floating) != 1 or len({len(tensor) for tensor in named.values()}) != 1:
            return []
        key, x = floating[0], named[floating[0]]
        is_picture = x.ndim == 4 and (x.shape[1] == 3 or key == "pixel_values") and len(named) == 1
        kind = Pictures if is_picture else Speech if huggingface.is_speech(self._model, key) else None
        if kind is None or not len(x) or (self.form and self.form[:2] != (kind, key)):
            return []
        examples = [{name: tensor[row] for name, tensor in named.items()} for row in range(len(x))]
        if self.form is None:
            one = answers.completed(self._model, stacked(examples[:1]))
            self.form = Form(kind, key, max(_FEWEST_TOKENS_EACH, self._count_tokens(one.get("", one))))
        return examples


def _inputs(model: Any, batch: Batch) -> Batch:
    """A copy on the CPU, without labels: those that the model does not take, or computes its loss by."""
    (given, named), taken = arguments(batch), inputs_for(model, batch)
    given = given[: huggingface.before_labels(given) if huggingface.is_model(model) else taken.positional]
    named = huggingface.without_labels(model, {key: named[key] for key in named if key in taken.values})
    if len(given) == 1 and huggingface.is_speech(model, main := getattr(model, "main_input_name", "")):
        given, named = (), dict(zip([main], given, strict=True))
    kept = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), named or given)
    if any(tensor.isnan().any() for tensor in tensors_in(kept)):
        raise InputError("A batch holds a NaN. Leave it out, or if that is padding, fill it with zeros.")
    return kept


def _digest(batch: Batch) -> bytes:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in tensors_in(batch):
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
