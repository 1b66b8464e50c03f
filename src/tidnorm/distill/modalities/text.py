"""Token ids for a Hugging Face model: single texts, or pairs such as a question and a passage."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tidnorm._core.huggingface.models import decoder_start, is_encoder_decoder, padding_id, position_limit
from tidnorm._core.huggingface.tokens import Tokens, pad

LONGEST = 2048
_LENGTH_WITHOUT_A_LIMIT = 512
_SPLICED, _REPLACED = 0.6, 0.06  # Shares of the sequences, and of the tokens.


class Texts:
    """Long, very short, repetitive and random sequences, framed as the real ones are.

    The frame is their special tokens. That of a pair includes its first text, with the separator after it.
    """

    def __init__(self, model: Any, rows: Sequence[Tokens]) -> None:
        self.longest = min(position_limit(model) or _LENGTH_WITHOUT_A_LIMIT, LONGEST)
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self._filler = padding_id(model)
        self._start = decoder_start(model) if is_encoder_decoder(model) else None
        sequences = [row["input_ids"].tolist() for row in rows]
        self._prefix, self._suffix = _shared_token(sequences, 0), _shared_token(sequences, -1)
        self._typed = any(row["token_type_ids"].any() for row in rows if "token_type_ids" in row)
        parts = [
            (ids[: (at := self._body_start(ids))], ids[at : len(ids) - len(self._suffix)])
            for ids in sequences
        ]
        self._heads = [head for head, _ in parts if 2 * len(head) <= self.longest] or [self._prefix]
        self._bodies = [body for _, body in parts if body] or [[0]]
        self.kinds: dict[str, Callable[[int, random.Random], list[int]]] = {
            "long": self._joined,
            "very short": self._fragment,
            "repetitive": self._repeated,
            "random tokens": self._random,
        }

    def batch(self, kind: str, lengths: Sequence[int], rng: random.Random) -> dict[str, Tensor]:
        heads = rng.choices(self._heads, k=len(lengths))
        room = [
            max(1, min(n, self.longest) - len(h) - len(self._suffix))
            for n, h in zip(lengths, heads, strict=True)
        ]
        return self._framed(heads, [self.kinds[kind](length, rng) for length in room])

    def _body_start(self, ids: list[int]) -> int:
        separators = (place + 1 for place in range(len(ids) - 2, 0, -1) if [ids[place]] == self._suffix)
        return next(separators, len(self._prefix))

    def _framed(self, heads: list[list[int]], bodies: list[list[int]]) -> dict[str, Tensor]:
        rows = []
        for head, body in zip(heads, bodies, strict=True):
            rows.append({"input_ids": torch.tensor(head + body + self._suffix)})
            if self._typed:
                second = [int(len(head) > len(self._prefix))] * (len(body) + len(self._suffix))
                rows[-1]["token_type_ids"] = torch.tensor([0] * len(head) + second)
        batch = pad(rows, self._filler)
        if self._start is not None:
            shifted = batch["input_ids"].roll(1, dims=1)
            shifted[:, 0] = self._start
            batch |= {"decoder_input_ids": shifted, "decoder_attention_mask": batch["attention_mask"].clone()}
        return batch

    def odd(self, tokens: int, rng: random.Random) -> dict[str, Tensor]:
        kind = rng.choice(list(self.kinds))
        if kind == "very short":
            length = 6
        elif kind == "long" or rng.random() < 0.25:
            length = rng.choice([self.longest, self.longest // 2])
        else:
            length = min(rng.choice([16, 32, 64, 128]), self.longest)
        return self.batch(kind, [length] * max(1, tokens // max(length, len(self._heads[0]))), rng)

    def openings(self, tokens: int, rng: random.Random) -> Iterator[dict[str, Tensor]]:
        """Endless batches of first tokens, if sequences have no fixed one. Models treat it specially."""
        counts = Counter(token for body in self._bodies for token in body)
        words, weights = list(counts), [seen**0.6 for seen in counts.values()]
        while not self._prefix:
            unseen = [self._random(1, rng) for _ in range(tokens // 8)]
            seen = [[word] for word in rng.choices(words, weights, k=tokens - len(unseen))]
            yield self._framed([[]] * tokens, unseen + seen)

    def varied(self, batch: Any, rng: random.Random) -> dict[str, Tensor]:
        """Most sequences end as their neighbour does, and a few tokens are random. The frames stay.

        A classifier is sure of most real texts. Such mixtures lie near its boundaries.
        """
        ids, lengths = batch["input_ids"].clone(), batch["attention_mask"].sum(1).tolist()
        starts = [self._body_start(row[:length]) for row, length in zip(ids.tolist(), lengths, strict=True)]
        ends = [length - len(self._suffix) for length in lengths]
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            if rng.random() < _SPLICED:
                span = slice(
                    max(start, starts[row - 1], round(rng.uniform(0.2, 0.8) * end)), min(end, ends[row - 1])
                )
                ids[row, span] = batch["input_ids"][row - 1, span]
            share = rng.uniform(0, 2 * _REPLACED)
            for place in range(start, end):
                if rng.random() < share:
                    ids[row, place] = self._random(1, rng)[0]
        return batch | {"input_ids": ids}

    def checks(self) -> dict[str, list[Any]]:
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


def _shared_token(sequences: Sequence[list[int]], index: int) -> list[int]:
    tokens = {ids[index] for ids in sequences}
    return list(tokens) if len(tokens) == 1 else []
