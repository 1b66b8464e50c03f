"""Inputs unlike the user's, made from theirs. Without norms, only training keeps activations in range."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tidnorm._core.huggingface.models import decoder_start, is_encoder_decoder, padding_id, position_limit
from tidnorm._core.huggingface.tokens import pad

LONGEST = 2048
_LENGTH_WITHOUT_A_LIMIT = 512
_SPLICED, _REPLACED = 0.6, 0.06  # Shares of the sequences, and of the tokens.


class Augmentation:
    """Long, very short, repetitive and random sequences, framed by the special tokens of the real ones."""

    def __init__(self, model: Any, sequences: Sequence[Tensor]) -> None:
        self.longest = min(position_limit(model) or _LENGTH_WITHOUT_A_LIMIT, LONGEST)
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self._filler = padding_id(model)
        self._start = decoder_start(model) if is_encoder_decoder(model) else None
        self._prefix, self._suffix = _shared_token(sequences, 0), _shared_token(sequences, -1)
        bodies = (ids[len(self._prefix) : len(ids) - len(self._suffix)].tolist() for ids in sequences)
        self._bodies = [body for body in bodies if body] or [[0]]
        self.kinds: dict[str, Callable[[int, random.Random], list[int]]] = {
            "long": self._joined,
            "very short": self._fragment,
            "repetitive": self._repeated,
            "random tokens": self._random,
        }

    def batch(self, kind: str, lengths: Sequence[int], rng: random.Random) -> dict[str, Tensor]:
        frame = len(self._prefix) + len(self._suffix)
        return self._framed([self.kinds[kind](max(1, min(n, self.longest) - frame), rng) for n in lengths])

    def _framed(self, bodies: list[list[int]]) -> dict[str, Tensor]:
        rows = [{"input_ids": torch.tensor(self._prefix + body + self._suffix)} for body in bodies]
        batch = pad(rows, self._filler)
        if self._start is not None:
            shifted = batch["input_ids"].roll(1, dims=1)
            shifted[:, 0] = self._start
            batch |= {"decoder_input_ids": shifted, "decoder_attention_mask": batch["attention_mask"].clone()}
        return batch

    def training_batch(self, tokens: int, rng: random.Random) -> dict[str, Tensor]:
        kind = rng.choice(list(self.kinds))
        if kind == "very short":
            length = 6
        elif kind == "long" or rng.random() < 0.25:
            length = rng.choice([self.longest, self.longest // 2])
        else:
            length = min(rng.choice([16, 32, 64, 128]), self.longest)
        return self.batch(kind, [length] * max(1, tokens // length), rng)

    def openings(self, count: int, rng: random.Random) -> Iterator[dict[str, Tensor]]:
        """Endless batches of first tokens, if sequences have no fixed one. Models treat it specially."""
        counts = Counter(token for body in self._bodies for token in body)
        tokens, weights = list(counts), [seen**0.6 for seen in counts.values()]
        while not self._prefix:
            unseen = [self._random(1, rng) for _ in range(count // 8)]
            yield self._framed(
                unseen + [[token] for token in rng.choices(tokens, weights, k=count - len(unseen))]
            )

    def blended(self, batch: dict[str, Tensor], rng: random.Random) -> dict[str, Tensor]:
        """Most sequences end as their neighbour does, and a few tokens are random. The frames stay."""
        ids, lengths = batch["input_ids"].clone(), batch["attention_mask"].sum(1).tolist()
        start, ends = len(self._prefix), [length - len(self._suffix) for length in lengths]
        for row, end in enumerate(ends):
            if rng.random() < _SPLICED:
                span = slice(max(start, round(rng.uniform(0.2, 0.8) * end)), min(end, ends[row - 1]))
                ids[row, span] = batch["input_ids"][row - 1, span]
            share = rng.uniform(0, 2 * _REPLACED)
            for place in range(start, end):
                if rng.random() < share:
                    ids[row, place] = self._random(1, rng)[0]
        return batch | {"input_ids": ids}

    def checks(self) -> dict[str, list[dict[str, Tensor]]]:
        """A fixed set of batches of each kind, up to the full length."""
        rng = random.Random("checks")
        lengths = {"long": [[self.longest]], "very short": [[1] * 8 + [6] * 24]}
        return {
            kind: [self.batch(kind, row, rng) for row in lengths.get(kind, [[32] * 8, [self.longest]])]
            for kind in self.kinds
        }

    def _joined(self, length: int, rng: random.Random) -> list[int]:
        ids: list[int] = []
        while len(ids) < length:
            ids += rng.choice(self._bodies)
        return ids[:length]

    def _fragment(self, length: int, rng: random.Random) -> list[int]:
        body = rng.choice(self._bodies)
        start = rng.randrange(len(body))
        return body[start : start + rng.randint(1, length)]

    def _repeated(self, length: int, rng: random.Random) -> list[int]:
        unit = self._random(1, rng) if rng.random() < 0.25 else self._fragment(rng.choice([1, 2, 8]), rng)
        return (unit * length)[:length]

    def _random(self, length: int, rng: random.Random) -> list[int]:
        """Neighbouring ids tend to be of one script or rarity, so half are drawn from a narrow range."""
        width = self._vocabulary if rng.random() < 0.5 else min(256, self._vocabulary)
        low = rng.randint(0, self._vocabulary - width)
        ids = (low + rng.randrange(width) for _ in range(length))
        # Some heads count closing tokens, so there must be no second one.
        return [self._bodies[0][0] if [token] == self._suffix else token for token in ids]


def _shared_token(sequences: Sequence[Tensor], index: int) -> list[int]:
    tokens = {int(ids[index]) for ids in sequences}
    return list(tokens) if len(tokens) == 1 else []
