"""A text file of any size as batches for a model: an even sample of it, tokenised."""

import os
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tidnorm._core.batches import Reservoir
from tidnorm._core.errors import InputError
from tidnorm._core.huggingface import tokens as sequences
from tidnorm._core.huggingface.models import is_causal, padding_id
from tidnorm._core.huggingface.tokens import Tokens
from tidnorm._core.models import device_of
from tidnorm.distill.augmentation import LONGEST
from tidnorm.formats import read_lines
from tidnorm.integrations.transformers.loading import Pretrained

BATCH_TOKENS = 1024

_PASSAGE_CHARACTERS = 8000
_CHARACTERS_PER_TOKEN = 6  # More than most text takes, so that the sample is not short.
_PASSAGES_AT_ONCE = 128
_LINE_BREAKS = ("\n", "\n", "\n\n", " \n ", " ")
# The share of passages cut into windows rather than lines. Language models mostly see running text.
_RUNNING_TEXT = {True: 0.85, False: 0.03}
_LONGEST_ANSWER = 64


def text_batches(
    pretrained: Pretrained, path: str | os.PathLike[str], limit: int = 64
) -> list[dict[str, Tensor]]:
    """Up to `limit` padded batches of about a thousand tokens, the same at every call."""
    return list(islice(stream_batches(pretrained, path, limit), limit))


def stream_batches(
    pretrained: Pretrained, path: str | os.PathLike[str], count: int
) -> Iterator[dict[str, Tensor]]:
    """Read the file through now, keeping enough for `count` batches, and tokenise as they are asked for."""
    rng = random.Random(0)
    wanted = max(_PASSAGES_AT_ONCE, count * BATCH_TOKENS * _CHARACTERS_PER_TOKEN // _PASSAGE_CHARACTERS)
    passages = Reservoir(wanted, _passages(read_lines(path)), rng).items
    rng.shuffle(passages)
    if not passages:
        raise InputError(f"{path} holds no text. Pass a file with a sentence, paragraph or document a line.")
    return _batches(pretrained, passages, rng)


def _passages(lines: Iterable[str]) -> Iterator[list[str]]:
    """Runs of neighbouring lines, of about the same number of characters."""
    passage: list[str] = []
    size = 0
    for line in lines:
        for start in range(0, len(line), _PASSAGE_CHARACTERS):
            passage.append(line[start : start + _PASSAGE_CHARACTERS])
            size += len(passage[-1]) + 1
            if size >= _PASSAGE_CHARACTERS:
                yield passage
                passage, size = [], 0
    if passage:
        yield passage


def _batches(
    pretrained: Pretrained, passages: list[list[str]], rng: random.Random
) -> Iterator[dict[str, Tensor]]:
    model = pretrained.model
    for start in range(0, len(passages), _PASSAGES_AT_ONCE):
        some = passages[start : start + _PASSAGES_AT_ONCE]
        rows = [row for passage in some for row in _cut(pretrained, passage, rng)]
        # A short file still has to make several batches, so that one can be held out.
        tokens = min(BATCH_TOKENS, sum(len(row["input_ids"]) for row in rows) // 4)
        for group in sequences.group(rows, tokens, rng):
            batch = sequences.pad(group, padding_id(model))
            yield (
                _with_answers(model, batch)
                if model.config.is_encoder_decoder and model.can_generate()
                else batch
            )


def _cut(pretrained: Pretrained, passage: list[str], rng: random.Random) -> Iterator[Tokens]:
    """The passage's lines, or windows over it, none longer than the model takes."""
    tokenizer, longest = pretrained.tokenizer, min(pretrained.max_length, LONGEST)
    running = rng.random() < _RUNNING_TEXT[is_causal(pretrained.model)]
    texts = [rng.choice(_LINE_BREAKS).join(passage)] if running else passage
    length = min(longest, 2 ** rng.choice([5, 6, 7, 7, 8, 9, 10, 10])) if running else longest
    prefix, suffix = _frame(tokenizer)
    room = max(1, length - len(prefix) - len(suffix))
    for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]:
        for start in range(0, len(ids), room):
            yield {"input_ids": torch.tensor(prefix + ids[start : start + room] + suffix)}


def _frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    bare, framed = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
    return framed[:start], framed[start + len(bare) :]


@torch.no_grad()
def _with_answers(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """A decoder reads its own output, which may be in another language than the text."""
    inputs = {key: tensor.to(device_of(model)) for key, tensor in batch.items()}
    length = min(_LONGEST_ANSWER, batch["input_ids"].shape[1] + 4)
    answers = model.generate(**inputs, max_length=length, min_length=0, num_beams=1, do_sample=False).cpu()
    real = answers != padding_id(model)
    real[:, 0] = True  # T5 starts with its padding token.
    return batch | {
        "decoder_input_ids": answers,
        "decoder_attention_mask": real.flip(1).cummax(1)[0].flip(1).long(),
    }
