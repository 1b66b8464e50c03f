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
from tidnorm._core.huggingface import answers
from tidnorm._core.huggingface import tokens as sequences
from tidnorm._core.huggingface.models import generates, is_causal, padding_id
from tidnorm._core.huggingface.tokens import Tokens
from tidnorm.distill.modalities.text import LONGEST
from tidnorm.formats import read_lines
from tidnorm.integrations.transformers.loading import Pretrained

BATCH_TOKENS = 1024
PAIRS = "Put the question, a tab and its passage on each line."

_PASSAGE_CHARACTERS = 8000
_CHARACTERS_PER_TOKEN = 6  # More than most text takes, so that the sample is not short.
_PASSAGES_AT_ONCE = 128
_LINE_BREAKS = ("\n", "\n", "\n\n", " \n ", " ")
# The share of passages cut into windows rather than lines. Language models mostly see running text.
_RUNNING_TEXT = {True: 0.85, False: 0.03}


def text_batches(
    pretrained: Pretrained, path: str | os.PathLike[str], limit: int = 64
) -> list[dict[str, Tensor]]:
    """Up to `limit` padded batches of about a thousand tokens, the same at every call."""
    model, batches = pretrained.model, islice(stream_batches(pretrained, path, limit), limit)
    return [answers.completed(model, batch) for batch in batches]


def stream_batches(
    pretrained: Pretrained, path: str | os.PathLike[str], count: int
) -> Iterator[dict[str, Tensor]]:
    """Read the file through now, keeping enough for `count` batches, and tokenise as they are asked for."""
    rng = random.Random(0)
    wanted = max(_PASSAGES_AT_ONCE, count * BATCH_TOKENS * _CHARACTERS_PER_TOKEN // _PASSAGE_CHARACTERS)
    lines = (as_read_by(pretrained, *line) for line in enumerate(read_lines(path, tabs=True), 1))
    passages = Reservoir(wanted, _passages(lines), rng).items
    rng.shuffle(passages)
    if not passages:
        raise InputError(f"{path} holds no text. Pass a file with a sentence, paragraph or document a line.")
    if pretrained.needs_pairs:
        passages = [pairs for passage in passages if (pairs := [line for line in passage if "\t" in line])]
        if not passages:
            raise InputError(f"{path} holds no pair, and the model reads pairs. {PAIRS}")
    return _batches(pretrained, passages, rng)


def as_read_by(pretrained: Pretrained, number: int, line: str) -> str:
    """The line, in which a tab stays only if it makes a pair."""
    if (tabs := line.count("\t")) > 1 and pretrained.needs_pairs:
        raise InputError(f"Line {number} has {tabs + 1} columns, and the model reads pairs. {PAIRS}")
    return line if tabs == 1 and not generates(pretrained.model) else line.replace("\t", " ")


def _passages(lines: Iterable[str]) -> Iterator[list[str]]:
    """Runs of neighbouring lines, of about the same number of characters."""
    passage: list[str] = []
    size = 0
    for line in lines:
        # Only the start of a long pair is of the model's form.
        for start in range(0, 1 if "\t" in line[:_PASSAGE_CHARACTERS] else len(line), _PASSAGE_CHARACTERS):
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
            yield sequences.pad(group, padding_id(model))


def _cut(pretrained: Pretrained, passage: list[str], rng: random.Random) -> Iterator[Tokens]:
    """The passage's lines, or windows over it, none longer than the model takes."""
    tokenizer, longest = pretrained.processor, min(pretrained.max_length, LONGEST)
    if pretrained.takes_pairs:
        yield from (encode(pretrained, line, longest) for line in passage if "\t" in line)
        passage = [line for line in passage if "\t" not in line]
    elif pretrained.embedder is not None:  # It embeds each text by itself.
        passage = [text for line in passage for text in line.split("\t")]
    if not passage:
        return
    running = rng.random() < _RUNNING_TEXT[is_causal(pretrained.model)]
    texts = [rng.choice(_LINE_BREAKS).join(passage)] if running else passage
    length = min(longest, 2 ** rng.choice([5, 6, 7, 7, 8, 9, 10, 10])) if running else longest
    prefix, suffix = _frame(tokenizer)
    prefix += tokenizer(pretrained.prompt.rstrip(), add_special_tokens=False)["input_ids"]
    room = max(1, length - len(prefix) - len(suffix))
    for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]:
        for start in range(0, len(ids), room):
            yield {"input_ids": torch.tensor(prefix + ids[start : start + room] + suffix)}


def encode(pretrained: Pretrained, line: str, longest: int | None = None) -> Tokens:
    """One text or a pair, with the model's special tokens. The longer text of a pair is cut first."""
    texts = line.split("\t") if pretrained.takes_pairs else [pretrained.prompt + line.replace("\t", " ")]
    encoded = pretrained.processor(*texts, truncation=longest is not None, max_length=longest, verbose=False)
    keys = ("input_ids", "token_type_ids")[: len(texts)]
    return {key: torch.tensor(encoded[key], dtype=torch.long) for key in keys if key in encoded}


def _frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    bare, framed = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
    return framed[:start], framed[start + len(bare) :]
